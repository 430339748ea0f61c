"""An operand of an FP8 product: its format, its scale, and its copy in that format.

A scale is a power of two, so that scaling rounds nothing. It decides only which values are too large or too small.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

WIDTH_MULTIPLE = 16  # cuBLAS refuses other widths
TOKEN_MULTIPLE = 128  # a weight's gradient sums over the tokens, which makes their count a width too
SLOTS = 64  # of an operand's statistics, so that a kernel's programs do not all queue for one address
PEAK, SATURATED, UNDERFLOWED = range(3)  # in a slot. The peak is the bits of a float32, which sort as it does
_EXPONENT_BITS = 0x7F800000


class Format(NamedTuple):
    dtype: torch.dtype
    largest: float  # greater magnitudes saturate: they become this one
    vanishing: float  # half the smallest step: magnitudes up to this one underflow to zero
    peak_from: float  # the expected peak is scaled to between this and twice this


E4M3 = Format(torch.float8_e4m3fn, 448.0, 2.0**-10, 2.0**7)  # a peak may grow 1.75 times from one step to the next
E5M2 = Format(torch.float8_e5m2, 57344.0, 2.0**-17, 2.0**10)  # and here 28 times, as gradients have spikes


def scales_for(peaks: Tensor, peak_from: Tensor | float) -> Tensor:
    """fp32 [...] -> [..., 4]: (the scale's inverse, the scale) twice, as cuBLAS wants a scale on a 16-byte boundary."""
    power_of_two = (peaks.clamp(2.0**-100, 2.0**100).view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    inverse, scale = power_of_two / peak_from, peak_from / power_of_two
    return torch.stack([inverse, scale, inverse, scale], -1)


@dataclass(eq=False)
class Operand:
    format: Format
    statistics: Tensor  # int64 [SLOTS, 4], of this step's casts
    scale: Tensor | None = None  # a row of `scales_for`, from the earlier steps' peaks; None if there are none
    values_cast: int = 0  # in this step

    @classmethod
    def new(cls, format: Format, device: torch.device, peak: float | None = None) -> "Operand":
        """One that is on its own, outside a model's `Scales`."""
        scale = None if peak is None else scales_for(torch.full((), peak, device=device), format.peak_from)
        return cls(format, torch.zeros(SLOTS, 4, dtype=torch.int64, device=device), scale)

    def scale_for(self, x: Tensor) -> Tensor:
        """With no earlier step to go by, it takes a pass over x to find its peak."""
        if self.scale is not None:
            return self.scale
        peak = torch.linalg.vector_norm(x, torch.inf) if x.numel() else x.new_zeros(())
        return scales_for(peak.float(), self.format.peak_from)


def padded(tokens: int) -> int:
    return -(-tokens // TOKEN_MULTIPLE) * TOKEN_MULTIPLE


@dataclass(frozen=True)
class Fp8Copy:
    """FP8 tensor cores sum only along the contiguous axis, so an operand of two products is needed both ways round."""

    operand: Operand
    rows: Tensor  # [tokens, width]
    columns: Tensor | None  # [width, padded tokens], with zeros as padding; None until something has transposed it
    scale: Tensor

    @classmethod
    def empty(
        cls, operand: Operand, shape: tuple[int, ...], both_ways: bool = False, scale: Tensor | None = None
    ) -> "Fp8Copy":
        """For a kernel to fill."""
        (tokens, width), scale = shape, operand.scale if scale is None else scale
        assert scale is not None
        operand.values_cast += tokens * width
        rows = scale.new_empty(tokens, width, dtype=operand.format.dtype)
        return cls(operand, rows, rows.new_empty(width, padded(tokens)) if both_ways else None, scale)
