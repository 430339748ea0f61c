#!/bin/bash
# Runs `bertforge finetune` as pretrain_large.sh, which must lie beside this file, runs `pretrain`.
#
#   sbatch slurm/finetune.sh task=mnli init=runs/large data=glue/MNLI out=runs/mnli
#
#SBATCH --job-name=bertforge
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=4
#SBATCH --mem-per-gpu=32G
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=USR1@300
set -euo pipefail

# $0 is Slurm's copy of this script, so its folder is found through the job's record.
folder=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's|^ *Command=\(.*\)/[^/]*\.sh.*|\1|p')
BERTFORGE_COMMAND=finetune exec bash "${folder:-slurm}/pretrain_large.sh" "$@"
