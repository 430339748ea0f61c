"""Dropout on 16 random bits an element: a quarter of the random numbers, for a rate that is exact to 1 in 65,536."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 1 << 16


@dataclass(frozen=True)
class DropoutRng:
    """All that a kernel needs to make the same mask in its forward and backward pass."""

    seed: int
    threshold: int  # an element whose 16 bits are below this is dropped; 0 turns dropout off

    @classmethod
    def new(cls, rate: float) -> "DropoutRng":
        threshold = round(rate * _LEVELS)
        # From the host's generator, so `torch.manual_seed` fixes it and nothing waits for the device. It is always
        # over 32 bits wide, because Triton compiles a kernel anew for each type of integer.
        return cls(int(torch.randint(1 << 32, 1 << 62, (), device="cpu")) if threshold else 1 << 32, threshold)

    @property
    def scale(self) -> float:
        return _LEVELS / (_LEVELS - self.threshold)


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, rate)
    # PyTorch's own dropout on a CPU draws a random number per element, and then costs more than the matrix products.
    rng = DropoutRng(0, round(rate * _LEVELS))
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None)
    keep = words.view(torch.int16)[: x.numel()].view(x.shape) >= rng.threshold - _LEVELS // 2
    return (x * keep.view(torch.uint8).to(x.dtype)).mul_(rng.scale)


def philox(left: np.ndarray, right: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
    """Philox 2x32 with 7 rounds."""
    left, right = (np.asarray(word, np.uint64) for word in np.broadcast_arrays(left, right))
    for turn in range(7):
        product = left * np.uint64(0xD256D193)
        left, right = (product >> 32) ^ right ^ np.uint64((key + turn * 0x9E3779B9) % 2**32), product & 0xFFFFFFFF
    return left, right


def _keep(rng: DropoutRng, left: np.ndarray, right: np.ndarray, word: np.ndarray, half: np.ndarray) -> Tensor:
    words = philox(left, right ^ (rng.seed >> 32), rng.seed % 2**32)
    bits = np.where(word, words[1], words[0])
    return torch.from_numpy(np.where(half, bits >> 16, bits & 0xFFFF) >= rng.threshold)


def feature_mask(rng: DropoutRng, rows: int, width: int) -> Tensor:
    """[rows, width]"""
    columns = np.arange(width)
    return _keep(rng, np.arange(rows)[:, None], columns // 4, columns & 2, columns & 1)


def score_mask(rng: DropoutRng, heads: int, first_token: int, length: int) -> Tensor:
    """[heads, queries, keys]"""
    keys = np.arange(length)
    queries, head = keys[:, None], np.arange(heads)[:, None, None]
    return _keep(rng, first_token + (queries & ~8), head * 65536 + keys // 16 * 8 + keys % 8, queries & 8, keys & 8)
