# shellcheck shell=bash
# What the scripts here share: a scratch folder, a copy of the project, a bare Debian, and an image built on one.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

need() {
  for tool; do
    command -v "$tool" >/dev/null || { echo "error: $0 needs $tool. Its first lines list the rest." >&2 && exit 2; }
  done
}

# WORK names a folder to keep. Without it the folder ends with the script.
use_scratch() {
  if [ -z "${WORK:-}" ]; then
    WORK=$(mktemp -d)
    trap 'rm -rf --one-file-system "$WORK"' EXIT
  fi
  mkdir -p "$WORK"
  WORK=$(realpath "$WORK")
  export WORK
}

# copy_project FOLDER: the files that git tracks, as they are now.
copy_project() {
  rm -rf "$1"
  mkdir -p "$1"
  git -C "$root" ls-files -z | tar -C "$root" --null --files-from - --create | tar -C "$1" --extract
}

# make_root SUITE FOLDER
make_root() {
  [ -e "$2/etc/host-certificates.crt" ] || debootstrap --variant=minbase "$1" "$2"
  # pip will trust what this machine trusts, for a network that inspects TLS.
  cp /etc/ssl/certs/ca-certificates.crt "$2/etc/host-certificates.crt"
}

builder() {
  buildah --root "$WORK/buildah" --runroot "$WORK/buildah-run" "$@"
}

# make_base FOLDER [flags of buildah config]: the image that stands in for a registry's.
make_base() {
  local base
  base=$(builder from scratch)
  builder add --quiet "$base" "$1" /
  builder config --env PIP_CERT=/etc/host-certificates.crt --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "${@:2}" "$base"
  builder commit --quiet --rm "$base" gan-dist-base
}

# build_image TAG [flags of buildah bud]
build_image() {
  builder bud --isolation chroot --format docker --build-arg BASE=localhost/gan-dist-base "${@:2}" \
    --file "$root/docker/Dockerfile" --tag "$1" "$root"
}
