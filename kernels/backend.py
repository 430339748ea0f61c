"""The two sets of kernels, and choosing one. The model calls them without knowing which it has."""

import importlib.util
import logging
import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bertforge.files.errors import UserError
from bertforge.kernels import attention_torch, layer_norm_torch
from bertforge.kernels.interpreter import enable_interpreter

log = logging.getLogger(__name__)

LARGEST_HEAD, LARGEST_HIDDEN = 128, 8192


@dataclass(frozen=True)
class Kernels:
    name: str
    attention: Callable[..., Tensor]
    layer_norm: Callable[..., Tensor]


TORCH = Kernels("torch", attention_torch.attention, layer_norm_torch.layer_norm)


def _triton_obstacle(device: torch.device, dtype: torch.dtype, hidden: int, head_dim: int) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    if head_dim > LARGEST_HEAD or hidden > LARGEST_HIDDEN:
        return f"they take heads up to {LARGEST_HEAD} wide and hidden sizes up to {LARGEST_HIDDEN}"
    if device.type == "cpu":
        return "Triton's interpreter computes bf16 wrongly" if dtype == torch.bfloat16 else None
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "they need a GPU of compute capability 8.0 (A100) or later"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is no gcc or clang on PATH"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        return "Triton needs Python.h, and this Python has no headers"
    return None


def select_kernels(choice: str, device: torch.device, dtype: torch.dtype, hidden: int, head_dim: int) -> Kernels:
    if choice == "torch" or (choice == "auto" and device.type == "cpu"):
        return TORCH
    if obstacle := _triton_obstacle(device, dtype, hidden, head_dim):
        if choice == "triton":
            raise UserError(f"kernels=triton cannot run here: {obstacle}. Use kernels=torch.")
        log.warning("the Triton kernels cannot run here (%s), so this run takes the slower PyTorch path", obstacle)
        return TORCH
    if device.type == "cpu":
        enable_interpreter()
    from bertforge.kernels import attention_triton, layer_norm_triton

    return Kernels("triton", attention_triton.attention, layer_norm_triton.layer_norm)
