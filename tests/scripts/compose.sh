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

if [ -z "${WORK:-}" ]; then
  WORK=$(mktemp -d)
  trap 'rm -rf --one-file-system "$WORK"' EXIT
fi
export WORK
mkdir -p "$WORK"

if [ ! -e "$WORK/image.tar" ]; then
  [ -e "$WORK/base/etc/debian_version" ] || debootstrap --variant=minbase --include=ca-certificates bookworm "$WORK/base"
  # The image trusts what this machine trusts, for a network that inspects TLS.
  cp /etc/ssl/certs/ca-certificates.crt "$WORK/base/etc/host-certificates.crt"
  builder=(buildah --root "$WORK/buildah" --runroot "$WORK/buildah-run")
  base=$("${builder[@]}" from scratch)
  "${builder[@]}" add --quiet "$base" "$WORK/base" /
  "${builder[@]}" config --env PIP_CERT=/etc/host-certificates.crt --env "PATH=/usr/local/bin:/usr/sbin:/usr/bin" "$base"
  "${builder[@]}" commit --quiet --rm "$base" gan-dist-base
  # The engine's namespace has no way out, so the packages are fetched before it starts.
  "${builder[@]}" bud --isolation chroot --format docker --build-arg BASE=localhost/gan-dist-base \
    --file "$root/docker/Dockerfile" --tag gan-dist "$root"
  "${builder[@]}" push --quiet gan-dist "docker-archive:$WORK/image.tar:gan-dist:latest"
fi
timeout -k 10 1200 unshare --net --mount --pid --fork --kill-child --mount-proc "$0" inside
