"""A linear layer whose three matrix products are in FP8: inputs and weights in E4M3, and gradients in E5M2."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bertforge.kernels.fp8.handover import GradientSlot, offer_slot, take_copy
from bertforge.kernels.fp8.operands import Fp8Copy, Operand


class Casts(NamedTuple):
    cast: Callable[[Tensor, Operand], Fp8Copy]
    transpose: Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Fp8Product:
    input: Operand
    weight: Operand
    gradient: Operand  # of the output
    casts: Casts
    keeps_weight: bool = True  # until the step ends. ZeRO-3 has no room for that
    kept_weight: Fp8Copy | None = None

    def columns_of(self, copy: Fp8Copy) -> Tensor:
        return self.casts.transpose(copy.rows) if copy.columns is None else copy.columns

    def copy_of_weight(self, weight: Tensor) -> Fp8Copy:
        if self.kept_weight:
            return self.kept_weight
        copy = self.casts.cast(weight.detach(), self.weight)
        copy = Fp8Copy(copy.operand, copy.rows, self.columns_of(copy), copy.scale)
        self.kept_weight = copy if self.keeps_weight else None
        return copy


def attach_product(weight: Tensor, product: Fp8Product | None) -> None:
    """From now on `linear` multiplies by this weight in FP8; or with None, no longer."""
    weight.fp8_product = product  # type: ignore[attr-defined]


def product_of(weight: Tensor) -> Fp8Product | None:
    return getattr(weight, "fp8_product", None)


def multiply(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, dtype: torch.dtype,
    bias: Tensor | None = None, sums_fast: bool = False,
) -> Tensor:  # fmt: skip
    """left @ right.T, unscaled. With `sums_fast`, Hopper's tensor cores keep the whole sum, in fewer bits than fp32."""
    if not left.numel():
        return left.new_zeros(len(left), len(right), dtype=dtype)
    scales = left_scale[0], right_scale[0]
    bias = None if bias is None else bias.clone()  # in DeepSpeed's flat buffer, it is not aligned as cuBLAS assumes
    return torch._scaled_mm(left, right.T, *scales, bias=bias, out_dtype=dtype, use_fast_accum=sums_fast)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, x_copy: Fp8Copy | None, product: Fp8Product,
        slot: GradientSlot, deliver: Callable[[Tensor], Tensor | None],
    ) -> Tensor:  # fmt: skip
        x_copy, weight_copy = x_copy or product.casts.cast(x, product.input), product.copy_of_weight(weight)
        ctx.product, ctx.slot, ctx.deliver, ctx.is_transposed = product, slot, deliver, x_copy.columns is not None
        ctx.save_for_backward(x_copy.columns if ctx.is_transposed else x_copy.rows, x_copy.scale, weight)
        return multiply(x_copy.rows, x_copy.scale, weight_copy.rows, weight_copy.scale, x.dtype, bias, sums_fast=True)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x_values, x_scale, weight), product = ctx.saved_tensors, ctx.product
        gradient = ctx.slot.take()
        if gradient and any(d_out.stride()):  # no stand-in, so the output had a second reader
            d_out, gradient = d_out + gradient.rows.to(d_out.dtype) * gradient.scale[0], None
        gradient = gradient or product.casts.cast(d_out, product.gradient)
        d_x = None
        if ctx.needs_input_grad[0]:
            weight_copy = product.copy_of_weight(weight)
            weight_columns = weight_copy.columns[:, : len(weight_copy.rows)]
            d_x = multiply(gradient.rows, gradient.scale, weight_columns, weight_copy.scale, d_out.dtype)
        x_columns = x_values if ctx.is_transposed else product.casts.transpose(x_values)
        d_weight = multiply(product.columns_of(gradient), gradient.scale, x_columns, x_scale, d_out.dtype)
        d_bias = d_out.sum(0) if ctx.needs_input_grad[2] else None
        return d_x, ctx.deliver(d_weight), d_bias, None, None, None, None


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, product: Fp8Product, deliver: Callable[[Tensor], Tensor | None]
) -> Tensor:
    """`F.linear` on [rows, width]. `deliver` is given the weight's gradient, and returns what autograd should get."""
    (x, x_copy), slot = take_copy(x, product.input), GradientSlot(product.gradient)
    out = _Fp8Linear.apply(x, weight, bias, x_copy, product, slot, deliver)
    sums_bias = bias is not None and bias.requires_grad  # which takes the gradient in 16 bits
    if out.requires_grad and product.gradient.scale is not None and not sums_bias:
        offer_slot(out, slot)
    return out
