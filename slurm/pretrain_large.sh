#!/bin/bash
# Pretrains BERT-Large with one task per GPU, and requeues itself until the model is exported.
#
#   sbatch [sbatch flags] slurm/pretrain_large.sh [key=value ...]
#   sbatch --nodes=8 --account=lab slurm/pretrain_large.sh data=/scratch/shards out=/scratch/large
#
# A flag overrides the line below that has its name. For --gres, -c or another --mem-per flag, which Slurm refuses
# beside these lines, write slurm/submit.sh in place of sbatch. The keys are those of `bertforge pretrain`.
# See docs/guides/cluster.md.
#
#SBATCH --job-name=bertforge
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=4
#SBATCH --mem=0
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=USR1@300
set -euo pipefail

# sbatch runs a copy of this script, so the folder that it came from is looked up in the job's record.
submitted=$(scontrol show job "${SLURM_JOB_ID:-0}" 2>/dev/null | sed -n 's|^ *Command=\(.*\)/[^/]*\.sh.*|\1|p') || true
for folder in "$(dirname "$0")" "$submitted" slurm; do [[ -f $folder/common.sh ]] && break; done
source "$folder/common.sh" # must lie beside this script

# Users' copies of the first release's finetune.sh and pretrain_base.sh run this script with these two variables.
[[ ${BERTFORGE_COMMAND:-pretrain} == pretrain ]] || train "$BERTFORGE_COMMAND" "$@"
pretrain "${BERTFORGE_MODEL:-large}" "$@"
