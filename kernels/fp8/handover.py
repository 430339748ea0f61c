"""How the kernel before a product hands it an FP8 copy of its input, and the kernel after it one of its gradient.

Autograd passes only tensors of the model's type. So a copy travels beside one: an input's as an attribute of that
tensor, and a gradient's in a `GradientSlot`. Where nothing else needs the 16-bit values, they are not written, and
autograd is given a stand-in. If no copy arrives, the product makes its own: that is slower, and gives the same bits.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from bertforge.kernels.fp8.operands import Fp8Copy, Operand


@cache
def _scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


def stand_in(like: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """It takes no memory. It is NaN, so that any use of its values would show."""
    return _scalar(torch.nan, like.dtype, like.device).expand(like.shape if shape is None else shape)


def gradient_stand_in(like: Tensor) -> Tensor:
    """It is zero, so that autograd can add another reader's gradient to it."""
    return _scalar(0.0, like.dtype, like.device).expand(like.shape)


def feed(parameter: Tensor, operand: Operand | None) -> None:
    """Says that the result of the operation with this parameter goes straight into a product, as that operand."""
    parameter.fp8_reader = operand  # type: ignore[attr-defined]


def copy_for_reader(parameter: Tensor, shape: tuple[int, ...], both_ways: bool = False) -> Fp8Copy | None:
    """For the kernel of that operation to fill. None if no product waits for it, or its scale is not yet known."""
    operand: Operand | None = getattr(parameter, "fp8_reader", None)
    return None if operand is None or operand.scale is None else Fp8Copy.empty(operand, shape, both_ways)


def with_copy(x: Tensor, copy: Fp8Copy | None, for_product: Tensor | None = None) -> Tensor:
    """`for_product` is a second output of x's operation, whose backward pass then adds the two gradients itself."""
    if copy:
        x.fp8_copy = copy, for_product  # type: ignore[attr-defined]
    return x


def take_copy(x: Tensor, operand: Operand) -> tuple[Tensor, Fp8Copy | None]:
    """(the tensor that gets the product's gradient, x's copy if it has one)"""
    copy, for_product = vars(x).pop("fp8_copy", (None, None))
    if copy is None or copy.operand is not operand:
        return x, None
    # Activation checkpointing gives x a new history, and the second output none.
    return for_product if for_product is not None and for_product.grad_fn is x.grad_fn else x, copy


@dataclass
class GradientSlot:
    """For the first operation that reads a product's output."""

    operand: Operand
    copy: Fp8Copy | None = None

    def to_fill(self, shape: tuple[int, ...], both_ways: bool = False) -> Fp8Copy:
        self.copy = Fp8Copy.empty(self.operand, shape, both_ways)
        return self.copy

    def take(self) -> Fp8Copy | None:
        copy, self.copy = self.copy, None
        return copy


def offer_slot(out: Tensor, slot: GradientSlot) -> None:
    out.fp8_slot = slot  # type: ignore[attr-defined]


def take_slot(out: Tensor | None) -> GradientSlot | None:
    return None if out is None else vars(out).pop("fp8_slot", None)
