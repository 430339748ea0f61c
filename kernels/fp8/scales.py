"""The scales of all a model's FP8 products, which come from the peaks of earlier steps (delayed scaling).

A kernel can then write FP8 as it goes, without knowing its whole result first. The peaks are kept on the host.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bertforge.kernels.fp8.handover import feed
from bertforge.kernels.fp8.operands import E4M3, E5M2, PEAK, SATURATED, SLOTS, UNDERFLOWED, Operand, scales_for
from bertforge.kernels.fp8.product import Casts, Fp8Product, attach_product
from bertforge.kernels.sequences import to_device

FORMATS = {"input": E4M3, "weight": E4M3, "gradient": E5M2}  # a product's operands, in the order of every table here
_DECAY = 0.5 ** (1 / 32)  # an old peak halves in 32 steps


class Matrix(NamedTuple):
    weight: Tensor
    fed_by: Tensor | None  # the parameter of the operation whose result is this product's input, if nothing is between


class Measurements(NamedTuple):
    """float64 on the device. Over ranks, take the peaks' maximum and the counts' sum."""

    peaks: Tensor  # [products, operands]
    counts: Tensor  # [products, operands, (saturated, underflowed, all)]


class Scales:
    def __init__(
        self, matrices: Mapping[str, Matrix], casts: Casts, device: torch.device,
        keeps_weights: bool = True, loss_factor: int = 1,
    ) -> None:  # fmt: skip
        """The backward pass is of the loss times `loss_factor`. `peaks` are kept without it, so that it may change."""
        self._factors = np.array([1, 1, loss_factor])
        self.names, self._matrices, self._device = list(matrices), list(matrices.values()), device
        self.peaks = np.zeros((len(matrices), len(FORMATS)))  # 0 until a step has measured one
        self._statistics = torch.zeros(*self.peaks.shape, SLOTS, 4, dtype=torch.int64, device=device)
        self._operands = [
            [Operand(format, own) for format, own in zip(FORMATS.values(), statistics, strict=True)]
            for statistics in self._statistics
        ]
        self._products = [Fp8Product(x, weight, d_out, casts, keeps_weights) for x, weight, d_out in self._operands]

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step's forward and backward passes. Outside it, the model multiplies in its own type."""
        peak_from = torch.tensor([format.peak_from for format in FORMATS.values()], device="cpu")
        on_host = scales_for(torch.from_numpy(self.peaks * self._factors).float(), peak_from)
        scales = to_device(on_host.numpy(), self._device).flatten(0, 1).unbind()
        operands = (operand for own in self._operands for operand in own)
        for operand, scale, peak in zip(operands, scales, self.peaks.flat, strict=True):
            operand.scale, operand.values_cast = scale if peak else None, 0
        self._statistics.zero_()
        self._attach(self._products)
        try:
            yield
        finally:
            self._attach([None] * len(self._products))
            for product in self._products:
                product.kept_weight = None

    def _attach(self, products: Sequence[Fp8Product | None]) -> None:
        for matrix, product in zip(self._matrices, products, strict=True):
            attach_product(matrix.weight, product)
            if matrix.fed_by is not None:
                feed(matrix.fed_by, product.input if product else None)

    def measurements(self) -> Measurements:
        """Of this rank's casts in the last step."""
        peaks = self._statistics[..., PEAK].amax(-1).int().view(torch.float32).double()
        values_cast = np.array([[operand.values_cast for operand in own] for own in self._operands], np.int64)
        lost = [self._statistics[..., count].sum(-1) for count in (SATURATED, UNDERFLOWED)]
        return Measurements(peaks, torch.stack([*lost, to_device(values_cast, self._device)], -1).double())

    def update(self, peaks: np.ndarray) -> None:
        """With a step's peaks over all ranks. One that is zero or not finite says nothing of the next step's."""
        is_telling = np.isfinite(peaks) & (peaks > 0)
        self.peaks = np.where(is_telling, np.maximum(peaks / self._factors, self.peaks * _DECAY), self.peaks)
