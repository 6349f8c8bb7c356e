#!/usr/bin/env bash
# Train under SLURM for as many time limits as it takes. From the activated environment:
#
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --time 4:00:00 launch/slurm.sbatch --data photos
#
# Two minutes before the limit the ranks get SIGUSR1. They save and exit with 75, and the job queues itself again.
# A rank gets 4 CPUs, for its step, its reader and its exchange. sbatch --cpus-per-task changes that.
#SBATCH --job-name=gan-dist
#SBATCH --cpus-per-task=4
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# srun does not inherit the request in every SLURM, and a rank that is not bound would count the node's cores.
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then
  export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
  export TF_NUM_INTRAOP_THREADS=${TF_NUM_INTRAOP_THREADS:-$SLURM_CPUS_PER_TASK}
fi

# Not --kill-on-bad-exit, whose kills would hide the 75.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --wait=30 python -m gan_dist.train "$@"
status=$?
if [ "$status" = 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
