"""Dropout on 16 random bits an element: a quarter of the random numbers, for a rate that is exact to 1 in 65,536."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 1 << 16


@dataclass(frozen=True)
class DropoutDraw:
    """All that a kernel needs to make the same mask in its forward and backward pass."""

    seed: int
    threshold: int  # an element whose 16 bits are below this is dropped; 0 turns dropout off

    @classmethod
    def new(cls, rate: float) -> "DropoutDraw":
        threshold = round(rate * _LEVELS)
        # From the host's generator, so `torch.manual_seed` fixes it and nothing waits for the device. It is always
        # over 32 bits wide, because Triton compiles a kernel anew for each type of integer.
        return cls(int(torch.randint(1 << 32, 1 << 62, (), device="cpu")) if threshold else 1 << 32, threshold)

    @property
    def scale(self) -> float:
        return _LEVELS / (_LEVELS - self.threshold)


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate or x.device.type != "cpu":
        return F.dropout(x, rate)
    # PyTorch's own dropout on a CPU draws a random number per element, and then costs more than the matrix products.
    draw = DropoutDraw(0, round(rate * _LEVELS))
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None)
    keep = words.view(torch.int16)[: x.numel()].view(x.shape) >= draw.threshold - _LEVELS // 2
    return (x * keep.view(torch.uint8).to(x.dtype)).mul_(draw.scale)
