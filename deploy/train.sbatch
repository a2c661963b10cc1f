#!/bin/bash
# sbatch deploy/train.sbatch python train.py
#
# One task for each rank. With torchrun, use --ntasks-per-node=1 and give torchrun's command line instead.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
set -euo pipefail

# A token for this job alone. srun hands it to every task, and with it the hosts' watchers find each other.
HANGSAFE_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export HANGSAFE_TOKEN MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# A hung job is reported, and then ended so that it gives its GPUs back: exit code 124. PyTorch reads its place from
# RANK, WORLD_SIZE and LOCAL_RANK, which srun does not set.
# shellcheck disable=SC2016
srun --kill-on-bad-exit bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
    exec hangsafe run --peers auto --on-hang kill --report-dir "hangsafe-reports/$SLURM_JOB_ID" -- "$@"
' task "$@"
