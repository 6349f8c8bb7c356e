#!/usr/bin/env bash
# Build the CUDA image with no registry and no GPU, and run its Horovod on the CPU.
# Needs root, debootstrap, buildah, micromamba and 25 GB. WORK names a scratch folder to keep.
# Debian with conda-forge's CUDA 12.8 and GCC 13 stands in for NVIDIA's base, which has those two on Ubuntu.
set -euo pipefail
# shellcheck source=tests/scripts/roots.sh
. "$(dirname "$0")/roots.sh"

need debootstrap buildah micromamba
use_scratch
make_root bookworm "$WORK/base"
cuda=/usr/local/cuda
[ -d "$WORK/base$cuda" ] || micromamba create --quiet --yes --prefix "$WORK/base$cuda" --relocate-prefix "$cuda" \
  --override-channels --channel conda-forge cuda-version=12.8 cuda-nvcc-impl cuda-cudart-static cuda-nvtx-dev gxx=13
make_base "$WORK/base" --env "PATH=/usr/local/bin:/usr/sbin:/usr/bin:$cuda/bin" \
  --env "CC=$cuda/bin/gcc" --env "CXX=$cuda/bin/g++" --env "LD_LIBRARY_PATH=$cuda/lib"

override() { sed -n "s/^ *$1: //p" "$root/docker/compose.gpu.yaml"; }
build_image gan-dist-cuda --build-arg "EXTRAS=$(override EXTRAS)" --build-arg "HOROVOD_FLAGS=$(override HOROVOD_FLAGS)"

container=$(builder from --pull-never gan-dist-cuda)
inside() { builder run --isolation chroot --volume /dev/shm:/dev/shm "$container" -- "$@"; }
inside horovodrun -np 2 gan-dist doctor | tee "$WORK/doctor.log"
grep -q "built with MPI, Gloo, NCCL, CUDA" "$WORK/doctor.log"
inside sh -c 'ldd /opt/venv/lib/*/site-packages/horovod/tensorflow/mpi_lib*.so' | grep "libnccl.* => /opt/venv/"
echo "The CUDA image built, and its Horovod has NCCL and sums on the CPU. Nothing ran on a GPU."
