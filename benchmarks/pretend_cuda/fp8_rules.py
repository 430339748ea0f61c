"""What CUDA asks of an FP8 product. The CPU's version takes any layout."""

from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes, of each matrix's start and rows, and of a scale
_BIAS_ALIGNMENT = 256  # PyTorch does not tell cuBLAS otherwise


def check_fp8_product(operation: Any, args: tuple, kwargs: dict) -> None:
    # For the meta device, torch applies its own rules for CUDA: row-major by column-major, in multiples of 16.
    def on_meta(x: Any) -> Any:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x

    operation(*map(on_meta, args), **{name: on_meta(value) for name, value in kwargs.items()})

    def start(x: Tensor) -> int:
        return int(x.storage_offset()) * x.itemsize

    (left, right, left_scale, right_scale), bias = args[:4], args[4] if len(args) > 4 else None
    if left.dtype == right.dtype == torch.float8_e5m2:
        raise RuntimeError("cuBLAS cannot multiply E5M2 by E5M2")
    offsets = [left.stride(0), right.stride(1), *map(start, (left, right, left_scale, right_scale))]
    if any(offset % _ALIGNMENT for offset in offsets) or (bias is not None and start(bias) % _BIAS_ALIGNMENT):
        raise RuntimeError("cuBLAS was given an operand, a scale or a bias that is not aligned")
