#!/usr/bin/env bash
# Run `make demo` as a new user would: not root, on a bare Debian 13 with the README's tools and nothing more.
# Needs root and debootstrap. The arguments are flags of train. WORK names a scratch folder to keep, with the pictures.
set -euo pipefail
# shellcheck source=tests/scripts/roots.sh
. "$(dirname "$0")/roots.sh"
tools=(python3 python3-venv make g++)

if [ "${1:-}" = inside ]; then
  shift
  system=$WORK/trixie
  mount --rbind /dev "$system/dev"
  mount --rbind /sys "$system/sys"
  mount -t tmpfs tmpfs "$system/dev/shm"
  mount -t proc proc "$system/proc"
  cp /etc/hosts /etc/resolv.conf "$system/etc"
  clean=(env -i PATH=/usr/sbin:/usr/bin)
  for name in PIP_INDEX_URL PIP_DEFAULT_TIMEOUT http_proxy https_proxy no_proxy; do
    [ -z "${!name:-}" ] || clean+=("$name=${!name}")
  done
  chroot "$system" "${clean[@]}" DEBIAN_FRONTEND=noninteractive sh -ec \
    "apt-get update -qq; apt-get install -y -qq --no-install-recommends ${tools[*]}; id user || useradd --create-home user"
  copy_project "$system/home/user/gan_dist"
  chroot "$system" chown -R user: /home/user
  exec chroot --userspec user:user "$system" "${clean[@]}" HOME=/home/user PIP_CERT=/etc/host-certificates.crt \
    make -C /home/user/gan_dist demo ARGS="$*"
fi

need debootstrap git
use_scratch
make_root trixie "$WORK/trixie"
timeout -k 10 3600 unshare --mount --pid --fork --kill-child "$0" inside "$@" | tee "$WORK/demo.log"
grep -q "4 on 1 host, sync-sgd over Horovod" "$WORK/demo.log"
grep -q "Finished at step" "$WORK/demo.log"
find "$WORK/trixie/home/user/gan_dist/runs" -name '*.png' -size +1k | grep .
echo "The demo ended with these pictures on a bare Debian 13."
