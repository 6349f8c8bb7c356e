#!/usr/bin/env bash
# Try launch/slurm.sbatch on a SLURM of one node, which lives in namespaces of its own.
# Needs root, and Debian's slurm-wlm, munge and libpmix-dev.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

if [ "${1:-}" != inside ]; then
  exec timeout -k 10 600 unshare --net --uts --mount --pid --fork --kill-child --mount-proc "$0" inside
fi

work=$(mktemp -d)
trap 'tail -n 40 "$work"/*.out; rm -rf "$work"' EXIT
cd "$work"
hostname node
printf '127.0.0.1 localhost node\n' >hosts
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /run
ip link set lo up
ip address add 10.77.0.1/32 dev lo  # name look-ups want an address besides loopback's
mkdir /run/munge
mungekey --create --keyfile "$work/munge.key"
munged --force --key-file "$work/munge.key" --log-file "$work/munge.log" --seed-file "$work/munge.seed"

export SLURM_CONF=$work/slurm.conf PATH=$root/.venv/bin:$PATH
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=node
SlurmUser=root
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
TmpFS=$work
ProctrackType=proctrack/linuxproc
AuthInfo=cred_expire=10
SlurmdParameters=config_overrides
NodeName=node CPUs=8
PartitionName=all Nodes=node Default=YES
CONF
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &

wait_for() {
  for _ in $(seq 120); do
    ! "$@" >/dev/null 2>&1 || return 0
    sleep 1
  done
  echo "timed out: $*" >&2
  tail ./*.log >&2
  return 1
}

wait_for sh -c 'sinfo | grep idle'
job=$(sbatch --parsable --ntasks 2 --cpus-per-task 1 --time 30 "$root/launch/slurm.sbatch" --steps 600 --log-every 10 --out "my run")
wait_for test -s "my run/metrics.jsonl"
scancel --signal USR1 "$job"  # what --signal sends near the time limit
wait_for grep "Stopped by a signal" "slurm-$job.out"
wait_for sh -c "squeue --noheader --states PENDING | grep gan-dist"
scontrol update "JobId=$job" StartTime=now
wait_for grep "Finished at step 600" "slurm-$job.out"
grep -q "2 on 1 host" "slurm-$job.out"
grep -q "resuming at" "slurm-$job.out"

job=$(sbatch --parsable --ntasks 2 --output cpus.out "$root/launch/slurm.sbatch" --dry-run)
wait_for sh -c "scontrol show step $job.0 | grep CPUs=8"
wait_for grep "CPU, 4 threads" cpus.out

sbatch --wait --ntasks 2 --output plain.out --wrap "python -m gan_dist.train --dry-run"
grep -q "a single process" plain.out
echo "The job saved on the warning, requeued and finished; a rank had its 4 CPUs; plain python was one rank."
