"""`bertforge doctor`: whether this machine, or under srun this whole job, is fit to train."""

import platform
import socket
import time
from functools import partial

import numpy as np
import torch

from bertforge.files.errors import UserError
from bertforge.kernels.selection.backend import load_triton, missing_build_tool, triton_obstacle
from bertforge.kernels.selection.devices import DTYPES
from bertforge.kernels.selection.self_check import check_kernels, check_summed_product
from bertforge.kernels.sets import TORCH, Kernels
from bertforge.model.config import ModelConfig
from bertforge.model.families.modernbert import ModernBertConfig
from bertforge.train import hardware
from bertforge.train.budget.doctors_speed import MASK_RATE, DoctorsSpeed, usual_path
from bertforge.train.budget.estimate import BANDWIDTH_SHARE
from bertforge.train.distributed.engine import import_deepspeed
from bertforge.train.distributed.launch import own_ranks
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.objectives.masked_lm import MaskedLmLoss
from bertforge.train.settings import DoctorSettings
from bertforge.train.tuning.choice import SECONDS, is_tuned
from bertforge.train.tuning.fp8_trial import compare_with_bf16
from bertforge.train.tuning.record import MICRO_BATCH, Trial, fastest
from bertforge.train.tuning.trials import seconds_of
from bertforge.train.tuning.tuner import Job, Tuner

_PACKAGES = ("bertforge", "torch", "triton", "deepspeed", "apache-beam", "pyarrow", "tokenizers", "hydra-core", "wandb")
_REPEATS = 5
_MINI = ModelConfig(30522, 4, 256, 4, 1024)
# By family and device. Large; but Triton's interpreter would take minutes over that.
_CONFIGS = {
    ("bert", "cuda"): ModelConfig(30522, 24, 1024, 16, 4096),
    ("bert", "cpu"): ModelConfig(512, 2, 64, 1, 256),
    ("modernbert", "cuda"): ModernBertConfig(50368, 28, 1024, 16, 2624),
    ("modernbert", "cpu"): ModernBertConfig(512, 2, 64, 1, 96, window=8),
}
_BATCHES = {"bert": ((128, 4096), (512, 2048)), "modernbert": ((1024, 1024), (8192, 128))}  # (length, rows) on a GPU


def _kernels_and_jobs(family: str, dtype: torch.dtype, ranks: Ranks) -> tuple[Kernels, list[Job]]:
    """Pretraining on full rows, at each of the family's lengths."""
    config = _CONFIGS[family, ranks.device.type]
    kernels = TORCH if triton_obstacle(config.workload(dtype), ranks.device) else load_triton(ranks.device)
    compute = hardware.ComputeSetup(ranks.device.type, dtype, kernels.name, recompute=False)
    return kernels, [
        Job(config, compute, MaskedLmLoss(seq_len, MASK_RATE), np.full(rows * ranks.size, seq_len))
        for seq_len, rows in (_BATCHES[family] if ranks.device.type == "cuda" else ((32, 4),))
    ]


def _examine(settings: DoctorSettings, ranks: Ranks) -> tuple[list[str], list[str]]:
    """(findings, problems) of this rank."""
    device = ranks.device
    findings: list[str] = []
    problems: list[str] = []
    tool = missing_build_tool()
    (problems if tool and device.type == "cuda" else findings).append(tool or "a C compiler and Python.h are present")

    dtype = DTYPES[hardware.choose_precision(settings.precision, device)]
    work = _CONFIGS[settings.family, device.type].workload(dtype)
    try:
        if obstacle := triton_obstacle(work, device):
            findings.append(f"the Triton kernels are not used here: {obstacle}")
        else:
            findings.append(f"kernels in {dtype}" + (", in Triton's interpreter" if device.type == "cpu" else ""))
            for check in check_kernels(load_triton(device), work, device):
                (problems if check.problem else findings).append(str(check))
        check = check_summed_product(dtype, device)
        (problems if check.problem else findings).append(str(check))
        if settings.precision == "fp8":
            kernels, (job, *_) = _kernels_and_jobs(settings.family, dtype, ranks)
            checks, speed = compare_with_bf16(job, kernels, hardware.MAX_TOKENS[device.type], ranks)
            for check in checks:
                (problems if check.problem else findings).append(str(check))
            if speed:
                findings.append(f"at length {job.loss.seq_len}, layers in FP8 run at {speed:.2f} times bf16's speed")
        import_deepspeed(device)
    except Exception as error:  # reporting a broken installation is this command's job
        problems.append(f"an import failed ({type(error).__name__}: {error})")
    return findings, problems


def _tuning_table(family: str, dtype: torch.dtype, ranks: Ranks) -> tuple[list[str], dict[int, Trial | None]]:
    """(the table, each length's fastest micro-batch). Measured afresh."""
    (kernels, jobs), lines, best = _kernels_and_jobs(family, dtype, ranks), [], {}
    for job in jobs:
        config, seq_len = job.config, job.loss.seq_len
        found = Tuner(job, kernels, ranks).tune(SECONDS)
        best[seq_len] = fastest(found.trials[MICRO_BATCH])
        lines.append(f"tuning for {config.layers} layers of width {config.hidden} at length {seq_len} (* is chosen)")
        lines += [f"  {line}" for line in found.table()]
        if rate := found.tokens_per_second:
            lines.append(f"  implies {rate:,.0f} tokens/s a rank, before the update and communication")
    return lines, best


def _this_card(dtype: torch.dtype, ranks: Ranks) -> hardware.Card:
    source = torch.zeros(1 << 26 if ranks.device.type == "cuda" else 1 << 24, device=ranks.device)
    copying = 2 * source.nbytes / seconds_of(partial(torch.zeros_like(source).copy_, source), ranks.device) / 1e9
    name, tflops = hardware.device_name(ranks.device), hardware.peak_tflops(ranks.device, dtype)
    return hardware.Card(name, tflops, copying / BANDWIDTH_SHARE, hardware.memory_of(ranks) / 2**30)


def _speed(dtype: torch.dtype, best: dict[int, Trial | None], link: float | None, ranks: Ranks) -> DoctorsSpeed | None:
    config = _CONFIGS["bert", ranks.device.type]
    if ranks.device.type == "cpu":  # the toy in the table spends its time in Python, and says nothing of a real model
        hardware.keep_freed_memory()
        config, compute = _MINI, hardware.ComputeSetup("cpu", dtype, TORCH.name, recompute=False)
        job = Job(config, compute, MaskedLmLoss(128, MASK_RATE), np.full(8 * ranks.size, 128), 1024)
        best = {128: fastest(Tuner(job, TORCH, ranks).tune(SECONDS).trials[MICRO_BATCH])}
    if not (timed := [(seq_len, one.tokens, one.ms / 1e3) for seq_len, one in best.items() if one and one.ms]):
        return None
    sizes = [config.vocab_size, config.layers, config.hidden, config.heads, config.intermediate]
    return DoctorsSpeed(_this_card(dtype, ranks), dtype.itemsize, ranks.size, link, sizes, timed)


def _store(speed: DoctorsSpeed) -> str:
    try:
        speed.write(usual_path())
    except OSError as error:
        return f"could not be kept in {usual_path()} ({error.strerror}). XDG_CACHE_HOME names another folder"
    return f"is kept in {usual_path()}, for `bertforge pretrain ... dry_run=true gpu=doctor`"


def _all_reduce_bandwidth(ranks: Ranks) -> tuple[float | None, str]:
    """(GB/s, a line that says so)"""
    if ranks.size == 1:
        return None, "not measured with one rank; set nproc, or run under srun"
    values = torch.zeros(1 << 26 if ranks.device.type == "cuda" else 1 << 22, device=ranks.device)
    seconds = []
    for _ in range(_REPEATS):
        ranks.barrier()
        start = time.perf_counter()
        ranks.all_reduce(values)[0].item()
        seconds.append(time.perf_counter() - start)
    # As nccl-tests counts it, so that the figure compares with a link's rate whatever the number of ranks.
    bus_bytes = values.nbytes * 2 * (ranks.size - 1) / ranks.size
    rate = bus_bytes / min(seconds) / 1e9
    return rate, f"{rate:.2f} GB/s bus bandwidth ({values.nbytes >> 20} MiB, {ranks.size} ranks)"


def run(settings: DoctorSettings, command: list[str]) -> None:
    with own_ranks(settings.device, settings.nproc, command) as ranks:
        if ranks is None:
            return
        device = f"{socket.gethostname()}: {hardware.device_name(ranks.device)}"
        reports = ranks.all_gather((device, *_examine(settings, ranks)))
        is_sound = not any(problems for _, _, problems in reports)
        link, bandwidth = _all_reduce_bandwidth(ranks)
        table: list[str] = []
        speed = None
        if is_sound and is_tuned(settings.tune, ranks):
            dtype = DTYPES[hardware.choose_precision(settings.precision, ranks.device)]
            table, best = _tuning_table(settings.family, dtype, ranks)
            if settings.family == "bert":  # the dry run scales every model's speed from BERT's
                speed = _speed(dtype, best, link, ranks)
    if not ranks.is_rank_zero:
        return
    lines = ["versions", f"  python {platform.python_version()}, CUDA {torch.version.cuda or 'none'}"]
    lines += [f"  {package} {hardware.version_of(package)}" for package in _PACKAGES]
    lines += ["devices", *(f"  rank {rank}, {device}" for rank, (device, _, _) in enumerate(reports))]
    lines += ["checks on rank 0", *(f"  {finding}" for finding in reports[0][1]), *table]
    lines += ["all-reduce", f"  {bandwidth}"]
    lines += ["the measured speed", f"  {_store(speed)}"] if speed else []
    problems = [f"  rank {rank}: {problem}" for rank, (_, _, own) in enumerate(reports) for problem in own]
    print("\n".join([*lines, *(["problems", *problems] if problems else ["no problem found"])]), flush=True)
    if problems:
        raise UserError("this machine is not fit to train as it is. Mend the problems above, or set kernels=torch.")
