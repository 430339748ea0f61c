"""Choosing between GPU and CPU. Paid GPU hours are never spent on the CPU unless the user asked for it."""

import os
import warnings
from pathlib import Path

import torch

from bertforge.files.errors import UserError

_SLURM_GPU_VARIABLES = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
DEVICE_FILES = Path("/dev")

# The model's type at each precision. FP8 is only for the operands of some products.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def _sign_of_a_gpu() -> str | None:
    for name in _SLURM_GPU_VARIABLES:
        value = os.environ.get(name)
        if value and (name, value) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"Slurm gave this job GPUs ({name}={value})"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1", "NoDevFiles"):  # hidden on purpose
        return None
    if visible:
        return f"this job was given GPUs (CUDA_VISIBLE_DEVICES={visible})"
    found = sorted([*DEVICE_FILES.glob("nvidia[0-9]*"), *DEVICE_FILES.glob("kfd")])
    return f"this machine has a GPU ({found[0]})" if found else None


def _why_no_gpu() -> str | None:
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is a CPU-only build. Install a CUDA build of torch"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    cause = str(caught[0].message).splitlines()[0] if caught else "it finds no device"
    return f"torch {torch.__version__} cannot start CUDA ({cause}). Install a build of torch that suits the driver"


def device_type(choice: str) -> str:
    """`choice` (auto, cuda or cpu) as cuda or cpu."""
    if choice == "cpu":
        return "cpu"
    obstacle = _why_no_gpu()
    if obstacle is None:
        return "cuda"
    if wanted := "device=cuda is set" if choice == "cuda" else _sign_of_a_gpu():
        raise UserError(f"{wanted}, but {obstacle}, or set device=cpu to use the CPU on purpose.")
    return "cpu"


def claim_device(kind: str, index: int) -> torch.device:
    """Makes GPU `index` this process's own, and proves that torch can compute on it."""
    if kind == "cpu":
        return torch.device("cpu")
    if index >= torch.cuda.device_count():
        raise UserError(
            f"rank {index} of this node has no GPU of its own: it sees {torch.cuda.device_count()}. Start at most one "
            "rank per GPU (nproc), and under Slurm let every task see all its node's GPUs (no --gpus-per-task)."
        )
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(device)
        (torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)).cpu()
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot compute on GPU {index}: {str(error).splitlines()[0]}. Check that the "
            "card is free, and that this build supports it (the CUDA 12.8 and 13 builds drop the V100)."
        ) from None
    return device
