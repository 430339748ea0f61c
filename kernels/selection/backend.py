"""Choosing between the two sets of kernels. On a GPU, Triton's are used only after they have proved right there."""

import importlib.util
import logging
import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from bertforge.files.errors import UserError
from bertforge.kernels.selection.interpreter import enable_interpreter
from bertforge.kernels.selection.self_check import Workload, check_kernels
from bertforge.kernels.sets import TORCH, Kernels

log = logging.getLogger(__name__)

LARGEST_HEAD, LARGEST_HIDDEN = 128, 8192


def missing_build_tool() -> str | None:
    """Triton builds a small C launcher when it first runs on a GPU."""
    if not shutil.which(os.environ.get("CC") or "gcc") and not shutil.which("clang"):
        return "Triton needs a C compiler, and there is no gcc or clang on PATH (load one, or set CC)"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        return "Triton needs Python.h, and this Python has no headers (install python3-dev, or use a conda Python)"
    return None


def triton_obstacle(work: Workload, device: torch.device) -> str | None:
    """Why the Triton kernels are not meant for this job, if they are not."""
    if work.hidden // work.heads > LARGEST_HEAD or work.hidden > LARGEST_HIDDEN:
        return f"they take heads up to {LARGEST_HEAD} wide and hidden sizes up to {LARGEST_HIDDEN}"
    if device.type == "cpu":
        if importlib.util.find_spec("triton") is None:
            return "triton is not installed"
        return "Triton's interpreter computes bf16 wrongly" if work.dtype == torch.bfloat16 else None
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "they need a GPU of compute capability 8.0 (A100) or later"
    return None


def load_triton(device: torch.device) -> Kernels:
    if device.type == "cpu":
        enable_interpreter()
    from bertforge.kernels.triton_set import TRITON

    return TRITON


def proven_triton(
    work: Workload, device: torch.device, may_fall_back: bool, first_of_all_ranks: Callable[[str | None], str | None]
) -> Kernels:
    """Triton's kernels if they pass on every rank; otherwise PyTorch's, or an error."""
    try:
        kernels = load_triton(device)
        problem = next((str(check) for check in check_kernels(kernels, work, device) if check.problem), None)
    except ImportError as error:
        kernels, problem = TORCH, f"triton cannot be imported ({error})"
    if problem and (tool := missing_build_tool()):
        problem = f"{problem}. {tool}"
    if not (problem := first_of_all_ranks(problem)):
        return kernels
    failure = f"the Triton kernels failed their check. {problem}. `bertforge doctor` tells more."
    if not may_fall_back:
        raise UserError(f"{failure} To go on more slowly, set kernels=torch, or kernels=auto kernel_fallback=true.")
    log.warning("\n%s\n%s\nTHIS RUN TAKES THE SLOWER PYTORCH PATH.\n%s", "!" * 80, failure, "!" * 80)
    return TORCH


def select_kernels(
    choice: str,
    work: Workload,
    device: torch.device,
    may_fall_back: bool = True,
    first_of_all_ranks: Callable[[str | None], str | None] = lambda problem: problem,
) -> Kernels:
    if choice == "torch" or (choice == "auto" and device.type == "cpu"):
        return TORCH
    if obstacle := first_of_all_ranks(triton_obstacle(work, device)):
        if choice == "triton":
            raise UserError(f"kernels=triton cannot run here: {obstacle}. Use kernels=torch.")
        log.warning("the Triton kernels cannot run here (%s), so this run takes the PyTorch path", obstacle)
        return TORCH
    if device.type == "cpu":
        return load_triton(device)
    return proven_triton(work, device, may_fall_back and choice == "auto", first_of_all_ranks)


def select_for_all(
    choice: str,
    works: Sequence[Workload],
    device: torch.device,
    may_fall_back: bool,
    first_of_all_ranks: Callable[[str | None], str | None],
) -> Kernels:
    """One set for models that run together: Triton's only if it suits each of them."""
    for work in dict.fromkeys(works):
        if (kernels := select_kernels(choice, work, device, may_fall_back, first_of_all_ranks)) is TORCH:
            break
    return kernels
