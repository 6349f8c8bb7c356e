#!/usr/bin/env bash
# Train on hosts that this one reaches by SSH without a password:
#
#   launch/ssh.sh gpu1:4,gpu2:4 --data "/shared/my photos" --batch-size 128
#
# Every host needs this Python environment, this folder and the data at the same paths.
# LAUNCHER is horovodrun (the default), 'horovodrun --gloo' or mpirun, with any flags of its own.
set -euo pipefail

if ! [[ ${1:-} =~ ^[[:alnum:]][[:alnum:]._-]*:[1-9][0-9]*(,[[:alnum:]][[:alnum:]._-]*:[1-9][0-9]*)*$ ]]; then
  echo "usage: $0 HOST:SLOTS[,HOST:SLOTS...] [flags of train]" >&2
  exit 2
fi
hosts=$1
shift

workers=0
for host in ${hosts//,/ }; do
  workers=$((workers + ${host##*:}))
done

read -ra launcher <<<"${LAUNCHER:-horovodrun}"
if [ "${launcher[0]}" = mpirun ]; then
  launcher+=(--bind-to none -x PATH)
fi
exec "${launcher[@]}" -np "$workers" -H "$hosts" "$(command -v python)" -m gan_dist.train "$@"
