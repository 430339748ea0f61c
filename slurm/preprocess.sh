#!/bin/bash
# Runs `bertforge preprocess` on a Dask cluster of the job's own, with a worker on every core of every node.
#
#   sbatch [sbatch flags] slurm/preprocess.sh key=value ...
#   sbatch --nodes=4 slurm/preprocess.sh input=corpus/ tokenizer=vocab seq_len=[128,512] out=data/shards
#
# The corpus, out and scratch must be URLs, or on a file system that all nodes see. A job that is cut short resumes when
# it is submitted again. See docs/guides/cluster.md.
#
#SBATCH --job-name=bertforge-preprocess
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=16
#SBATCH --mem-per-cpu=2G
#SBATCH --open-mode=append
#SBATCH --requeue
set -euo pipefail

# sbatch runs a copy of this script, so the folder that it came from is looked up in the job's record.
submitted=$(scontrol show job "${SLURM_JOB_ID:-0}" 2>/dev/null | sed -n 's|^ *Command=\(.*\)/[^/]*\.sh.*|\1|p') || true
for folder in "$(dirname "$0")" "$submitted" slurm; do [[ -f $folder/common.sh ]] && break; done
source "$folder/common.sh" # must lie beside this script

find_bertforge
exec "$bertforge" preprocess runner=dask dask.slurm=true "$@"
