"""Casting to FP8 in plain PyTorch, as passes of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bertforge.kernels.fp8.operands import PEAK, SATURATED, UNDERFLOWED, Fp8Copy, Operand, padded


def cast(x: Tensor, operand: Operand) -> Fp8Copy:
    """Scales [tokens, width], rounds it to the nearest, and adds to the operand's statistics."""
    copy, format = Fp8Copy.empty(operand, x.shape, scale=operand.scale_for(x)), operand.format
    scaled = x.float() * copy.scale[1]
    copy.rows.copy_(scaled.clamp(-format.largest, format.largest))
    if x.numel():
        magnitudes, slot = scaled.abs_(), operand.statistics[0]
        slot[PEAK] = torch.maximum(slot[PEAK], (magnitudes.max() * copy.scale[0]).view(torch.int32))
        slot[SATURATED] += torch.count_nonzero(magnitudes > format.largest)
        slot[UNDERFLOWED] += torch.count_nonzero((magnitudes > 0) & (magnitudes <= format.vanishing))
    return copy


def transpose(rows: Tensor) -> Tensor:
    """[tokens, width] -> [width, padded tokens]"""
    padding = padded(len(rows)) - len(rows)
    return F.pad(rows.view(torch.uint8), (0, 0, 0, padding)).T.contiguous().view(rows.dtype)
