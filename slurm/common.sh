# shellcheck shell=bash
# What the job scripts share. Each sources this file, and sets $folder to the folder that holds it.

fail() {
    printf 'error: %s\n' "$1" >&2
    exit 1
}

[[ ${SLURM_JOB_ID:-} || ${needs_no_job:-} ]] || fail "this is a batch script. Submit it with: sbatch $0"

if [[ ${BERTFORGE_MODULES:-} ]]; then
    type module &>/dev/null || fail "BERTFORGE_MODULES is set, but there is no module command. Load them before sbatch."
    set +u
    # shellcheck disable=SC2086 # a list of words
    module load $BERTFORGE_MODULES
    set -u
fi

# Sets $bertforge to the command: $BERTFORGE, else the one on PATH, in .venv here, or in the checkout's .venv.
find_bertforge() {
    local candidate
    for candidate in "${BERTFORGE:-bertforge}" .venv/bin/bertforge "$folder/../.venv/bin/bertforge"; do
        bertforge=$(command -v "$candidate") && return
        [[ -z ${BERTFORGE:-} ]] || break
    done
    fail "cannot find ${BERTFORGE:-bertforge}. Activate its environment before sbatch, or set BERTFORGE to its path."
}

# Also sets $container to the words that go before the command.
find_bertforge_or_container() {
    read -ra container <<<"${BERTFORGE_CONTAINER:-}"
    if [[ ${BERTFORGE_CONTAINER:-} || ${BERTFORGE_SRUN_FLAGS:-} == *--container* ]]; then
        bertforge=${BERTFORGE:-bertforge} # the one inside
    else
        find_bertforge
    fi
}

# Sets $tasks (one for each GPU of a node), $cpus (for each task), and the variables that the ranks read.
place_ranks() {
    visible=${CUDA_VISIBLE_DEVICES:-}
    commas=${visible//[^,]/}
    tasks=${SLURM_GPUS_ON_NODE:-$((${#commas} + 1))} # Slurm before 21.08 does not set the first
    cpus=$((SLURM_CPUS_ON_NODE / tasks))
    ((cpus)) || fail "a node has $tasks GPUs but $SLURM_CPUS_ON_NODE CPUs. With -c, give --ntasks-per-node=$tasks too."

    # The ranks meet at the first node's address: its name in Slurm need not be one that resolves.
    if [[ -z ${MASTER_ADDR:-} ]]; then
        MASTER_ADDR=$(scontrol show node "$SLURMD_NODENAME" 2>/dev/null | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p') || true
    fi
    export MASTER_ADDR=${MASTER_ADDR:-$(hostname)}
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus < $(nproc) / tasks ? cpus : ($(nproc) + tasks - 1) / tasks))}

    # srun would take these as new requests, at odds with a --gres flag. Without them every task sees all its node's GPUs,
    # which NCCL needs. The ranks' places must come from Slurm, and not from the shell that submitted the job.
    unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_TRES_PER_TASK RANK WORLD_SIZE
    # A job that is submitted from an interactive one inherits these, and srun fails on them. It needs none of its own.
    unset "${!SLURM_MEM_PER_@}" "${!SLURM_CPU_BIND@}" SLURM_NTASKS_PER_GPU
}

# usage: requeue_or_exit SRUN_STATUS OUT
requeue_or_exit() {
    local status=$1 out=$2 record attempt
    # 75: saved and stopped on a signal. 76, or over 130: a task or a node was lost.
    ((status == 75 || status == 76 || status > 130)) || exit "$status"
    record=$(scontrol show job "$SLURM_JOB_ID") || exit "$status"
    [[ $record =~ JobState=RUNNING|Reason=TimeLimit ]] || exit "$status" # cancelled, or already requeued by Slurm

    # A job that keeps ending at the same checkpoint is not unlucky, but broken.
    out=${out/#\~/$HOME}
    attempt="$SLURM_JOB_ID $(echo "$out"/{,*/,*/*/}checkpoints/step-*[0-9] | cksum)" # fine-tuning may hold several runs
    mkdir -p "$out"
    echo "$attempt" >>"$out/.attempts"
    (($(grep -cxF "$attempt" "$out/.attempts") <= ${BERTFORGE_RETRIES:-3})) ||
        fail "the job ended again without a new checkpoint, and is not requeued. Mend the cause above and submit it again."
    echo "requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
    exit "$status"
}

# usage: train COMMAND key=value ...
train() {
    local out=runs container srun_flags status
    read -ra srun_flags <<<"${BERTFORGE_SRUN_FLAGS:-}"
    find_bertforge_or_container
    place_ranks
    export BERTFORGE_ERROR_MARK=$PWD/.bertforge-error-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
    export BERTFORGE_OUT_NOTE=$PWD/.bertforge-out-$SLURM_JOB_ID # the command says here what its out is

    # Slurm signals the tasks itself. This shell only has to outlive them, and to pass on a USR1 that was sent to it.
    trap : TERM
    trap 'kill -USR1 $! 2>/dev/null || true' USR1
    # Rank 0 ends last, as it scores and uploads alone. Without --wait=0, a site's WaitTime would kill it.
    srun --export=ALL --kill-on-bad-exit=1 --wait=0 --nodes="$SLURM_JOB_NUM_NODES" \
        --ntasks=$((SLURM_JOB_NUM_NODES * tasks)) --ntasks-per-node="$tasks" --cpus-per-task="$cpus" \
        ${srun_flags[@]+"${srun_flags[@]}"} ${container[@]+"${container[@]}"} "$bertforge" "$@" &
    until wait $! && status=0 || status=$?; ! kill -0 $! 2>/dev/null; do :; done # a trap ends `wait` early

    [[ ! -s $BERTFORGE_OUT_NOTE ]] || out=$(<"$BERTFORGE_OUT_NOTE")
    rm -f "$BERTFORGE_OUT_NOTE"
    rm "$BERTFORGE_ERROR_MARK" 2>/dev/null && exit 1 # a rank has said what is wrong, and a retry would not mend it
    requeue_or_exit "$status" "$out"
}

# usage: pretrain MODEL key=value ...
pretrain() {
    local model=$1 data= out= has_file= argument
    shift
    for argument; do
        case $argument in
        data=* | --data=*) data=${argument#*=} ;;
        out=* | --out=*) out=${argument#*=} ;;
        -* | +* | experiment=*) has_file=1 ;;
        esac
    done
    local shards='tokenizer=google-bert/bert-large-uncased seq_len=[128,512]'
    [[ $model != modernbert* ]] || shards='tokenizer=answerdotai/ModernBERT-base seq_len=[1024,8192]'
    # A config file, or the run that is resumed, may name shards of its own. Then the command itself checks them.
    [[ $has_file || $out == *'${'* || -f ${out/#\~/$HOME}/config.yaml ]] || data=${data:-data/shards}
    [[ -z $data || $data == *://* || -d ${data/#\~/$HOME} ]] || fail "there are no shards in $data (looking from $PWD). Set data=FOLDER, or make them with:
  bertforge preprocess input=YOUR_CORPUS $shards out=$(printf %q "$data")"
    # The user's keys and files outrank these. With init, the sizes come from that model, and the recipe is a gentle one.
    # A ModernBERT brings its own recipe.
    export BERTFORGE_DEFAULTS="data=data/shards out=runs/$model model=$model recipe=nvidia"
    train pretrain "$@"
}
