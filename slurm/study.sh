#!/bin/bash
# Pretrains BERT-Base with each objective to one budget, scores those models and Google's on GLUE, and writes one table.
# Run it on the login node, without sbatch. It checks everything, and then submits the jobs that are left to do.
#
#   slurm/study.sh [sbatch flags] key=value ...
#   slurm/study.sh --account=lab --time=12:00:00 data=data/shards glue=glue out=runs/study gpu_hours=16
#
# The flags are those of submit.sh, and the keys those of `bertforge study`. See docs/guides/study.md.
#
# This script is also the last of those jobs, which writes the table.
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=1
#SBATCH --mem-per-gpu=8G
#SBATCH --open-mode=append
set -euo pipefail

# sbatch runs a copy of this script, so the folder that it came from is looked up in the job's record.
submitted=$(scontrol show job "${SLURM_JOB_ID:-0}" 2>/dev/null | sed -n 's|^ *Command=\(.*\)/[^/]*\.sh.*|\1|p') || true
for folder in "$(dirname "$0")" "$submitted" slurm; do [[ -f $folder/common.sh ]] && break; done
needs_no_job=1
source "$folder/common.sh" # must lie beside this script

[[ ! ${SLURM_JOB_ID:-} || ${*: -1} != action=table ]] || train study "$@"

flags=() keys=() for_every_job=() action=jobs
until [[ $# == 0 || $1 =~ ^[a-z_]+= || $1 == --help || $1 == --config-* ]]; do
    flags+=("$1")
    shift
done
for word; do
    case $word in
    dry_run=true | action=check) action=check ;;
    dry_run=false) ;;
    offline=*) keys+=("$word") for_every_job+=("$word") ;;
    action=*) fail "this script chooses the action. For $word, run: bertforge study" ;;
    *) keys+=("$word") ;;
    esac
done

# The flags are the pretrainings'. The other jobs take them too, but with one GPU of that kind.
one_gpu=() option=
for flag in ${flags[@]+"${flags[@]}"}; do
    [[ $flag == -* ]] && option=${flag%%=*} # otherwise this is the value of the option before it
    case $option in
    --gres) flag=$(sed -E 's/(gpu:([^:,]*:)?)[0-9]+(,|$)/\11\3/' <<<"$flag") ;;
    --gpus-per-node | --ntasks-per-node) flag=$(sed -E 's/[0-9]+$/1/' <<<"$flag") ;;
    esac
    one_gpu+=("$flag")
done
one_gpu+=(--nodes=1)

# usage: study_begin OUT
study_begin() {
    out=$1
    name=bertforge-study-$(cksum <<<"$out" | cut -d' ' -f1)
    queued=$(squeue --noheader --user="$(id -un)" --name="$name" --format=%i)
    [[ -z $queued ]] || fail "this study still has jobs in the queue. Wait for them, or end them with: scancel --name=$name"
    mkdir -p "$out/logs"
}

# usage: submit LOG [sbatch flags] SCRIPT key=value ...
submit() {
    local log=$1 id
    shift
    if ! id=$("$folder/submit.sh" --parsable --job-name="$name" --kill-on-invalid-dep=yes \
        --output="${out//%/%%}/logs/$log.log" "$@"); then
        [[ -z ${ids[*]:-} ]] || scancel "${ids[@]}"
        fail "Slurm refused the job $log, so the study's other jobs are cancelled. Mend the cause above."
    fi
    ids[$log]=${id%%;*}
    echo "submitted $log as job ${ids[$log]}"
}

# usage: study_job NAME AFTER COMMAND key=value ...
study_job() {
    local log=$1 after=${2:+${ids[$2]:-}} command=$3
    shift 3
    set -- "$@" ${for_every_job[@]+"${for_every_job[@]}"}
    if [[ $command == pretrain ]]; then
        submit "$log" ${flags[@]+"${flags[@]}"} "$folder/pretrain_base.sh" "$@"
    else
        submit "$log" "${one_gpu[@]}" ${after:+"--dependency=afterok:$after"} "$folder/finetune.sh" "$@"
    fi
}

find_bertforge_or_container
printed=$(${container[@]+"${container[@]}"} "$bertforge" study ${keys[@]+"${keys[@]}"} "action=$action")
if ! calls=$(grep -E '^study_(begin|job) ' <<<"$printed"); then # there is nothing to submit
    echo "$printed"
    exit
fi

declare -A ids=()
unset WANDB_RUN_ID # it would make one run of them all
eval "$calls"
# After any ending, so that its log says what is missing.
submit table "${one_gpu[@]}" "--dependency=afterany:$(IFS=: && echo "${ids[*]}")" "$folder/study.sh" "${keys[@]}" action=table
echo "The table will be in $out/results.md, and the logs are in $out/logs. To stop the study: scancel --name=$name"
