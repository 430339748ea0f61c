#!/bin/bash
# Runs `bertforge preprocess` on a Dask cluster of the job's own, with a worker on every core of every node.
#
#   sbatch [sbatch flags] slurm/preprocess.sh key=value ...
#   sbatch --nodes=4 slurm/preprocess.sh input=corpus/ tokenizer=vocab seq_len=[128,512] out=data/shards
#
# The corpus, out and scratch must be on a file system that all nodes see. A job that is cut short resumes when it is
# submitted again. See docs/cluster.md.
#
#SBATCH --job-name=bertforge-preprocess
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=16
#SBATCH --mem-per-cpu=2G
#SBATCH --open-mode=append
#SBATCH --requeue
set -euo pipefail

fail() {
    printf 'error: %s\n' "$1" >&2
    exit 1
}

[[ ${SLURM_JOB_ID:-} ]] || fail "this is a batch script. Submit it with: sbatch slurm/preprocess.sh"

if [[ ${BERTFORGE_MODULES:-} ]]; then
    type module &>/dev/null || fail "BERTFORGE_MODULES is set, but there is no module command. Load them before sbatch."
    set +u
    # shellcheck disable=SC2086 # a list of words
    module load $BERTFORGE_MODULES
    set -u
fi

# $0 is Slurm's copy of this script, so the checkout is found through the job's record.
script=$(scontrol show job "$SLURM_JOB_ID" 2>/dev/null | sed -n 's|^ *Command=\(.*\)/preprocess\.sh.*|\1|p') || true
for candidate in "${BERTFORGE:-bertforge}" .venv/bin/bertforge "$script/../.venv/bin/bertforge"; do
    if command -v "$candidate" >/dev/null; then
        exec "$candidate" preprocess runner=dask dask.slurm=true "$@"
    fi
    [[ -z ${BERTFORGE:-} ]] || break
done
fail "cannot find ${BERTFORGE:-bertforge}. Activate its environment before sbatch, or set BERTFORGE to its path."
