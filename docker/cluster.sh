#!/usr/bin/env bash
# Build the image, train across containers, take them down, and exit with the job's status.
# The arguments are the flags of train. docs/clusters.md lists the variables.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

compose=(docker compose --project-name "gan-dist-$$" --file "$here/compose.yaml")
if [ "${GPU:-0}" != 0 ]; then
  compose+=(--file "$here/compose.gpu.yaml")
  export IMAGE=${IMAGE:-gan-dist-cuda} WORKERS=${WORKERS:-1}
fi

mkdir -p "${RUNS:=runs}"
RUNS=$(realpath "$RUNS") USER_ID=$(id -u) GROUP_ID=$(id -g)
THREADS=${THREADS:-$(($(nproc) / (${WORKERS:-2} * ${SLOTS:-1})))}
((THREADS > 0)) || THREADS=1
[ -z "${DATA:-}" ] || DATA=$(realpath -e "$DATA")
export RUNS USER_ID GROUP_ID THREADS DATA

owned_by_1000() {
  find "$RUNS" -uid 1000 -gid 1000 -print0 | LC_ALL=C sort -z
}

finish() {
  "${compose[@]}" down --volumes --remove-orphans || echo "Some containers may be left." >&2
  if [ -n "$theirs" ]; then
    owned_by_1000 | LC_ALL=C comm -z -23 - "$theirs" | xargs -0r chown -h --from=1000:1000 0:0 --
    rm "$theirs"
  fi
}
theirs=
trap finish EXIT

# The containers never run as root, so root lends them its runs. It takes back those, and what the containers have made,
# but nothing that user 1000 owned before.
if [ "$USER_ID" = 0 ]; then
  USER_ID=1000 GROUP_ID=1000
  list=$(mktemp)
  owned_by_1000 >"$list"
  theirs=$list
  chown -Rh --from=0:0 1000:1000 "$RUNS"
fi

[ -n "${PREBUILT:-}" ] || "${compose[@]}" build keys
"${compose[@]}" run --rm --no-TTY launcher "$@"
