"""FP8's scales, kept the same on every rank. So a checkpoint needs one set, and any number of ranks can resume it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from bertforge.kernels.fp8.scales import FORMATS, Scales
from bertforge.train.distributed.ranks import Ranks

Peaks = dict[str, dict[str, float]]  # by the matrix's name, and then the operand's


class Fp8Losses(NamedTuple):
    """How many values a step's casts lost, on all ranks together."""

    names: Sequence[str]  # of the matrices
    counts: np.ndarray  # [matrices, operands, (saturated, underflowed, all)]

    @property
    def shares(self) -> np.ndarray:
        """[matrices, operands, (saturated, underflowed)]"""
        return self.counts[..., :2] / self.counts[..., 2:].clip(min=1)

    @property
    def metrics(self) -> dict[str, float]:
        saturated, underflowed, cast = self.counts.sum((0, 1)).tolist()
        return {"fp8_saturated": saturated / max(cast, 1), "fp8_underflowed": underflowed / max(cast, 1)}


class SharedScales:
    def __init__(self, scales: Scales, ranks: Ranks) -> None:
        self.scales, self._ranks = scales, ranks
        self.losses: Fp8Losses | None = None  # of the last step

    def to_sum(self) -> Tensor:
        """The step's measurements, to be summed over the ranks and read back with its other totals."""
        peaks, counts = self.scales.measurements()
        if self._ranks.size > 1:
            dist.all_reduce(peaks, dist.ReduceOp.MAX)
        return torch.cat([peaks.flatten() * self._ranks.is_rank_zero, counts.flatten()])

    def update(self, summed: Sequence[float], was_skipped: bool) -> None:
        shape = self.scales.peaks.shape
        peaks, counts = np.split(np.array(summed), [self.scales.peaks.size])
        self.losses = Fp8Losses(self.scales.names, counts.reshape(*shape, 3))
        if not was_skipped:  # whose peaks may be huge, and would flush the next steps' values to zero
            self.scales.update(peaks.reshape(shape))

    def stored(self) -> Peaks:
        rows = zip(self.scales.names, self.scales.peaks.tolist(), strict=True)
        return {name: dict(zip(FORMATS, peaks, strict=True)) for name, peaks in rows}

    def restore(self, stored: Mapping[str, Mapping[str, float]]) -> None:
        """What a checkpoint lacks, the next step measures for itself."""
        for row, name in zip(self.scales.peaks, self.scales.names, strict=True):
            row[:] = [stored.get(name, {}).get(operand, 0.0) for operand in FORMATS]
