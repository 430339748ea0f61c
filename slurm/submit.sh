#!/bin/bash
# sbatch, for sites that ask for GPUs, CPUs or memory with other flags than the job scripts do.
#
#   slurm/submit.sh [sbatch flags] SCRIPT [key=value ...]
#   slurm/submit.sh --gres=gpu:a100:4 --ntasks-per-node=4 -c 8 --mem-per-cpu=4G slurm/pretrain_large.sh
#
# Slurm counts a script's #SBATCH lines as flags, and refuses two that ask for the same thing in different ways. So this
# submits the script without the lines that your flags, or your SBATCH_* variables, replace.
set -euo pipefail

flags=()
until [[ ${1:-} == *.sh && -f $1 ]]; do
    if (($# == 0)); then
        echo "error: no job script is named. Write: $0 [sbatch flags] slurm/pretrain_large.sh [key=value ...]" >&2
        exit 1
    fi
    flags+=("$1")
    shift
done
script=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
shift

given=" ${flags[*]:-} --gres=${SBATCH_GRES:-} "
lines=$(grep '^#SBATCH' "$script" || true)
leave_out() {
    lines=$(sed -E "/^#SBATCH +($1)=/d" <<<"$lines")
}
[[ ! $given =~ \ --gres[=\ ]([^\ ]*,)?gpu ]] || leave_out --gpus-per-node
[[ ! $given =~ \ (-c|--cpus-per-task) ]] || leave_out --cpus-per-gpu
if [[ $given =~ \ --mem(-per-[cg]pu)?[=\ ] || ${!SBATCH_MEM_PER_*} ]]; then
    leave_out '--mem|--mem-per-cpu|--mem-per-gpu'
fi

exec sbatch ${flags[@]+"${flags[@]}"} /dev/stdin "$@" <<SCRIPT
#!/bin/bash
$lines
exec bash $(printf %q "$script") "\$@"
SCRIPT
