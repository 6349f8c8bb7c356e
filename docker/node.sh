#!/usr/bin/env bash
# What a container of the cluster does: keys, worker, healthy, or launcher followed by the flags of train.
set -euo pipefail
role=${1:?give a role: keys, worker, healthy or launcher}
shift

case $role in
  keys)
    for key in host client; do
      [ -e "/keys/$key" ] || ssh-keygen -q -t ed25519 -N '' -f "/keys/$key"
    done
    echo "* $(cat /keys/host.pub)" >/keys/known_hosts
    ;;
  worker)
    exec /usr/sbin/sshd -D -e -o "SetEnv=PATH=$PATH LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-}"
    ;;
  healthy)
    exec ssh 127.0.0.1 true
    ;;
  launcher)
    # The service's name resolves to all of its containers.
    mapfile -t workers < <(getent ahostsv4 worker | awk '{print $1}' | sort -uV)
    slots=${SLOTS:-1}
    hosts=$(printf "%s:$slots," "${workers[@]}")
    exec horovodrun -np $((${#workers[@]} * slots)) -H "${hosts%,}" --network-interface eth0 \
      python -m gan_dist.train "$@"
    ;;
  *)
    exec "$role" "$@"
    ;;
esac
