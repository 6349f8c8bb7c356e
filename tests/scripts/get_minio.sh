#!/usr/bin/env bash
# Put conda-forge's MinIO server into an environment, for the tests of object storage: get_minio.sh VENV
# It needs no root and changes nothing outside VENV. Where it fails, those tests are skipped.
set -euo pipefail

command -v minio >/dev/null && exit 0
if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "There is no minio, and no micromamba, mamba or conda to fetch it with." >&2
  exit 1
fi

venv=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
echo "Fetching MinIO for the tests of object storage ..."
CONDA_PKGS_DIRS=$work/packages MAMBA_ROOT_PREFIX=$work/root HOME=$work \
  "$conda" create --quiet --yes --prefix "$work/minio" --override-channels --channel conda-forge \
  minio-server=2025.01.20.14.49.07
install "$work/minio/bin/minio" "$venv/bin/minio"
