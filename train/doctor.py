"""`bertforge doctor`: whether this machine, or under srun this whole job, is fit to train."""

import importlib.metadata
import platform
import socket
import time

import torch
import torch.distributed as dist

from bertforge.files.errors import UserError
from bertforge.files.processes import usable_cores
from bertforge.kernels.backend import load_triton, missing_build_tool, triton_obstacle
from bertforge.kernels.devices import DTYPES
from bertforge.kernels.self_check import Workload, check_kernels
from bertforge.train import hardware
from bertforge.train.engine import import_deepspeed
from bertforge.train.launch import own_ranks
from bertforge.train.ranks import Ranks
from bertforge.train.settings import MachineSettings

_PACKAGES = ("bertforge", "torch", "triton", "deepspeed", "apache-beam", "pyarrow", "tokenizers", "hydra-core", "wandb")
_REPEATS = 5


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{socket.gethostname()}: CPU, {usable_cores()} cores"
    card = torch.cuda.get_device_properties(device)
    return f"{socket.gethostname()}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"


def _examine(settings: MachineSettings, device: torch.device) -> tuple[list[str], list[str]]:
    """(findings, problems) of this rank."""
    findings: list[str] = []
    problems: list[str] = []
    tool = missing_build_tool()
    (problems if tool and device.type == "cuda" else findings).append(tool or "a C compiler and Python.h are present")

    dtype = DTYPES[hardware.choose_precision(settings.precision, device)]
    # BERT-Large's sizes; the interpreter would take minutes over them.
    sizes = (1024, 16, 4096, 30528) if device.type == "cuda" else (64, 1, 256, 512)
    work = Workload(*sizes, dropout=0.1, dtype=dtype)
    try:
        if obstacle := triton_obstacle(work, device):
            findings.append(f"the Triton kernels are not used here: {obstacle}")
        else:
            findings.append(f"kernels in {dtype}" + (", in Triton's interpreter" if device.type == "cpu" else ""))
            for verdict in check_kernels(load_triton(device), work, device):
                (problems if verdict.problem else findings).append(str(verdict))
        import_deepspeed(device)
    except Exception as error:  # reporting a broken installation is this command's job
        problems.append(f"an import failed ({type(error).__name__}: {error})")
    return findings, problems


def _all_reduce_bandwidth(ranks: Ranks) -> str:
    if ranks.size == 1:
        return "not measured with one rank; set nproc, or run under srun"
    values = torch.zeros(1 << 26 if ranks.device.type == "cuda" else 1 << 22, device=ranks.device)
    seconds = []
    for _ in range(_REPEATS):
        ranks.wait_for_all()
        start = time.perf_counter()
        ranks.sum(values)[0].item()
        seconds.append(time.perf_counter() - start)
    # As nccl-tests counts it, so that the figure compares with a link's rate whatever the number of ranks.
    bus_bytes = values.nbytes * 2 * (ranks.size - 1) / ranks.size
    return f"{bus_bytes / min(seconds) / 1e9:.2f} GB/s bus bandwidth ({values.nbytes >> 20} MiB, {ranks.size} ranks)"


def run(settings: MachineSettings, command: list[str]) -> None:
    with own_ranks(settings.device, settings.nproc, command) as ranks:
        if ranks is None:
            return
        reports: list = [None] * ranks.size
        dist.all_gather_object(reports, (_describe_device(ranks.device), *_examine(settings, ranks.device)))
        bandwidth = _all_reduce_bandwidth(ranks)
    if not ranks.is_first:
        return
    lines = ["versions", f"  python {platform.python_version()}, CUDA {torch.version.cuda or 'none'}"]
    lines += [f"  {package} {_version(package)}" for package in _PACKAGES]
    lines += ["devices", *(f"  rank {rank}, {device}" for rank, (device, _, _) in enumerate(reports))]
    lines += ["checks on rank 0", *(f"  {finding}" for finding in reports[0][1]), "all-reduce", f"  {bandwidth}"]
    problems = [f"  rank {rank}: {problem}" for rank, (_, _, own) in enumerate(reports) for problem in own]
    print("\n".join([*lines, *(["problems", *problems] if problems else ["no problem found"])]), flush=True)
    if problems:
        raise UserError("this machine is not fit to train as it is. Mend the problems above, or set kernels=torch.")
