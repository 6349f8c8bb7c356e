#!/usr/bin/env bash
# What a container does, under compose or in an MPIJob. Any other first word is run as a command.
set -euo pipefail
role=${1:?give a role: keys, worker, healthy, hosts or launcher}
shift
environment=/tmp/node-environment

ranks() {
  grep -lzx 'gan_dist[.]train' /proc/[0-9]*/cmdline 2>/dev/null | cut -d/ -f3 || true
}

case $role in
  keys)
    for key in host client; do
      [ -e "/keys/$key" ] || ssh-keygen -q -t ed25519 -N '' -f "/keys/$key"
    done
    ;;
  known-hosts)
    # For ssh_config. In an MPIJob, the one key that the operator gives is every host's key too.
    cat /keys/host.pub ~/.ssh/id_rsa.pub 2>/dev/null | sed 's/^/* /' || true
    ;;
  session)
    # For sshd_config. A login gets this container's environment, with its paths and its keys to object storage.
    # shellcheck source=/dev/null
    [ ! -e "$environment" ] || . "$environment"
    exec bash -c "${SSH_ORIGINAL_COMMAND:?this host only runs commands}"
    ;;
  worker)
    (umask 077 && export -p >"$environment")
    key=/keys/host
    [ -e "$key" ] || key=~/.ssh/id_rsa
    /usr/sbin/sshd -D -e -h "$key" &
    server=$!
    trap 'kill "$server"' TERM INT
    wait "$server" || status=$?
    # No new job can start here now. Ask the one that runs to save, and stay until it has.
    ranks | xargs -r bash -c 'kill -USR1 "$@"' kill || true
    while [ -n "$(ranks)" ]; do sleep 0.2; done
    sleep 1 # for the launcher to hear how they ended
    exit "${status:-0}"
    ;;
  healthy)
    exec ssh 127.0.0.1 true
    ;;
  hosts)
    # The operator lists a pod as soon as it runs, which may be before its name resolves or its sshd listens.
    # shellcheck disable=SC2016
    /etc/mpi/discover_hosts.sh |
      xargs -r -P 32 -I '{}' sh -c '! ssh -n -o ConnectTimeout=10 "$0" true 2>/dev/null || echo "$0"' '{}' | sort -V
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
