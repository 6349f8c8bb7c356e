#!/usr/bin/env bash
# Run `make setup` and a short demo with another GCC and Python, by default: compiler.sh 15 3.12
# Needs micromamba, which takes both from conda-forge. WORK names a scratch folder to keep.
set -euo pipefail
# shellcheck source=tests/scripts/roots.sh
. "$(dirname "$0")/roots.sh"
gcc=${1:-15} python=${2:-3.12}

need micromamba git
use_scratch
tools=$WORK/gcc-$gcc-python-$python
[ -d "$tools" ] || micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge \
  "gxx=$gcc" "python=$python"
copy_project "$WORK/gan_dist"
# A system with this compiler would have its libstdc++ too.
CC=$tools/bin/gcc CXX=$tools/bin/g++ LD_LIBRARY_PATH=$tools/lib timeout -k 10 3600 \
  make -C "$WORK/gan_dist" demo GPU=0 PYTHON="$tools/bin/python" ARGS="--steps 20" | tee "$WORK/demo.log"
grep -q "Finished at step 20" "$WORK/demo.log"
readelf --string-dump .comment "$WORK/gan_dist/.venv/lib/python$python"/site-packages/horovod/tensorflow/mpi_lib*.so |
  grep "GCC: .* $gcc\."
echo "Horovod built and trained with GCC $gcc and Python $python."
