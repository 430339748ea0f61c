"""Linear layers whose weight gradient is added to its fp32 sum by the matrix product that computes it.

Autograd would round each micro-batch's gradient to 16 bits, store it, and add it in further passes over memory.
A weight that has an `Fp8Product` attached is multiplied in FP8.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bertforge.kernels.fp8.product import fp8_linear, product_of


@dataclass(frozen=True)
class GradientSum:
    values: Tensor  # fp32, of the weight's shape
    on_added: Callable[[], None] = lambda: None


def attach_sum(weight: Tensor, total: GradientSum) -> None:
    """From now on the products here add to `total`, and give autograd no gradient for this weight."""
    weight.gradient_sum = total  # type: ignore[attr-defined]


def sum_of(weight: Tensor) -> GradientSum | None:
    return getattr(weight, "gradient_sum", None)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, in fp32."""
    if left.dtype == total.dtype or left.device.type == "cpu":  # which has no product from 16 bits into fp32
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def weight_gradient(total: GradientSum | None, d_out: Tensor, x: Tensor) -> Tensor | None:
    if total is None:
        return d_out.T @ x
    add_product(total.values, d_out.T, x)
    total.on_added()
    return None


def _deliver(total: GradientSum | None, gradient: Tensor) -> Tensor | None:
    """For FP8's products, which cannot add to their output."""
    if total is None:
        return gradient
    total.values.add_(gradient)
    total.on_added()
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.total = sum_of(weight)
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x = d_out @ weight if ctx.needs_input_grad[0] else None
        d_bias = d_out.sum(0) if ctx.needs_input_grad[2] else None
        return d_x, weight_gradient(ctx.total, d_out, x), d_bias


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on [rows, width]."""
    if product := product_of(weight):
        return fp8_linear(x, weight, bias, product, partial(_deliver, sum_of(weight)))
    return _Linear.apply(x, weight, bias) if sum_of(weight) else F.linear(x, weight, bias)


class _ResidualLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.total = sum_of(weight)
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return F.linear(x, weight, bias), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_residual: Tensor | None) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        # In place, which saves three passes over the rows: by now nothing else needs d_residual.
        d_x = d_out @ weight if d_residual is None else d_residual.addmm_(d_out, weight)
        return d_x, weight_gradient(ctx.total, d_out, x), None


def residual_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """(linear(x), x). The bias gets no gradient here: the kernel that follows sums it on the way."""
    bias = None if bias is None else bias.detach()
    if product_of(weight):  # then the LayerNorm that made x adds its two gradients
        return linear(x, weight, bias), x
    return _ResidualLinear.apply(x, weight, bias)
