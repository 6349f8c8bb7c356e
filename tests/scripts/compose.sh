#!/usr/bin/env bash
# Build the image and train across two worker containers, with no registry and no running Docker engine.
# Needs root, debootstrap, buildah, dockerd and docker compose. The engine lives in namespaces of its own.
# WORK names a scratch folder to keep, so that a second call skips the build.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

if [ "${1:-}" = inside ]; then
  mount -t tmpfs tmpfs /run
  ip link set lo up
  dockerd --data-root "$WORK/docker" --iptables=false --ip6tables=false --bridge=none >"$WORK/dockerd.log" 2>&1 &
  for _ in $(seq 60); do
    if docker info >/dev/null 2>&1; then break; fi
    sleep 1
  done
  docker image inspect gan-dist >/dev/null 2>&1 || docker load --input "$WORK/image.tar"
  export PREBUILT=1 WORKERS=2 RUNS="$WORK/my runs"
  rm -rf "$RUNS"
  make -C "$root" cluster ARGS="--steps 40" | tee "$WORK/job.log"
  grep -q "2 on 2 hosts, sync-sgd over Horovod" "$WORK/job.log"
  [ -O "$RUNS/dcgan/checkpoints/step-00000040.safetensors" ]
  status=0
  "$root/docker/cluster.sh" --steps many || status=$?
  [ "$status" = 2 ]
  [ -z "$(docker ps --all --quiet)$(docker volume ls --quiet)" ]
  echo "The compose cluster trained, passed on a refusal, and left nothing behind."
  exit
fi

# shellcheck source=tests/scripts/roots.sh
. "$root/tests/scripts/roots.sh"
need debootstrap buildah dockerd docker
use_scratch

if [ ! -e "$WORK/image.tar" ]; then
  make_root bookworm "$WORK/base"
  make_base "$WORK/base"
  # The engine's namespace has no way out, so the packages are fetched before it starts.
  build_image gan-dist
  builder push --quiet gan-dist "docker-archive:$WORK/image.tar:gan-dist:latest"
fi
timeout -k 10 1200 unshare --net --mount --pid --fork --kill-child --mount-proc "$0" inside
