"""LayerNorm fused with the bias, dropout and residual before it: one pass over memory each way.

Only the normalized rows are saved. The backward pass draws the dropout mask again, and each of its programs sums the
parameters' gradients over its own rows, so there are no atomics and results repeat.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bertforge.kernels.dropout.torch_op import DropoutRng
from bertforge.kernels.dropout.triton_op import keep_features
from bertforge.kernels.fp8.handover import (
    GradientSlot,
    copy_for_reader,
    gradient_stand_in,
    stand_in,
    take_slot,
    with_copy,
)
from bertforge.kernels.fp8.operands import Fp8Copy
from bertforge.kernels.fp8.triton_op import merge, no_statistics, record, store_rows, target
from bertforge.kernels.linear import linear

PER_THREAD = 8  # elements, unless tuning finds better
_VARYING = ["tokens", "seed", "threshold"]
_BACKWARD_PROGRAMS = 512  # a few per multiprocessor; each writes three rows of partial sums


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    X: tl.tensor, InputBias: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,
    Out: tl.tensor, Fp8: tl.tuple, Normalized: tl.tensor, InverseDeviations: tl.tensor, eps: tl.tensor,
    tokens: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, DROPOUT: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, WIDTH)[None, :]
    at = rows[:, None].to(tl.int64) * HIDDEN + columns
    inside = (rows[:, None] < tokens) & (columns < HIDDEN)

    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    if InputBias is not None:
        x += tl.load(InputBias + columns, columns < HIDDEN, 0.0).to(tl.float32)
    if DROPOUT:
        x = tl.where(keep_features(seed, threshold, rows, WIDTH), x * keep_scale, 0.0)
    if Residual is not None:
        x += tl.load(Residual + at, inside, 0.0).to(tl.float32)

    centred = tl.where(columns < HIDDEN, x - tl.sum(x, 1)[:, None] / HIDDEN, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1) / HIDDEN + eps)
    normalized = centred * inverse_deviation[:, None]
    weight = tl.load(Weight + columns, columns < HIDDEN, 0.0).to(tl.float32)
    bias = 0.0 if Bias is None else tl.load(Bias + columns, columns < HIDDEN, 0.0).to(tl.float32)
    out = (normalized * weight + bias).to(Out.dtype.element_ty)
    tl.store(Out + at, out, inside)
    if Normalized is not None:
        tl.store(Normalized + at, normalized, inside)
        tl.store(InverseDeviations + rows, inverse_deviation, rows < tokens)
    if Fp8 is not None:
        record(Fp8, store_rows(Fp8, at, out, inside))


@triton.jit(do_not_specialize=_VARYING)
def _backward(
    DOut: tl.tensor, DFromProduct: tl.tensor, Normalized: tl.tensor, InverseDeviations: tl.tensor, Weight: tl.tensor,
    DX: tl.tensor, Fp8: tl.tuple, DResidual: tl.tensor, PartialSums: tl.tensor,
    tokens: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, DROPOUT: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, WIDTH)[None, :]
    weight = tl.load(Weight + columns, columns < HIDDEN, 0.0).to(tl.float32)
    d_weight = tl.zeros([ROWS, WIDTH], tl.float32)
    d_bias = tl.zeros([ROWS, WIDTH], tl.float32)
    d_input_bias = tl.zeros([ROWS, WIDTH], tl.float32)
    statistics = no_statistics(ROWS, WIDTH)
    for first_row in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = first_row + tl.arange(0, ROWS)
        at = rows[:, None].to(tl.int64) * HIDDEN + columns
        inside = (rows[:, None] < tokens) & (columns < HIDDEN)
        d_out = tl.load(DOut + at, inside, 0.0).to(tl.float32)
        if DFromProduct is not None:
            d_out += tl.load(DFromProduct + at, inside, 0.0).to(tl.float32)
            d_out = d_out.to(DOut.dtype.element_ty).to(tl.float32)  # as autograd's sum would be rounded
        normalized = tl.load(Normalized + at, inside, 0.0).to(tl.float32)
        inverse_deviation = tl.load(InverseDeviations + rows, rows < tokens, 0.0)[:, None]

        d_normalized = d_out * weight
        along = tl.sum(d_normalized * normalized, 1)[:, None] / HIDDEN
        d_x = (d_normalized - tl.sum(d_normalized, 1)[:, None] / HIDDEN - normalized * along) * inverse_deviation
        if DResidual is not None:
            tl.store(DResidual + at, d_x, inside)
        if DROPOUT:
            d_x = tl.where(keep_features(seed, threshold, rows, WIDTH), d_x * keep_scale, 0.0)
        if Fp8 is None:
            tl.store(DX + at, d_x, inside)
        else:
            statistics = merge(statistics, store_rows(Fp8, at, d_x.to(DOut.dtype.element_ty), inside))
        d_weight += d_out * normalized
        d_bias += d_out
        d_input_bias += d_x

    PartialSums += tl.program_id(0) * (3 * HIDDEN) + columns
    tl.store(PartialSums, tl.sum(d_weight, 0)[None, :], columns < HIDDEN)
    tl.store(PartialSums + HIDDEN, tl.sum(d_bias, 0)[None, :], columns < HIDDEN)
    tl.store(PartialSums + 2 * HIDDEN, tl.sum(d_input_bias, 0)[None, :], columns < HIDDEN)
    if Fp8 is not None:
        record(Fp8, statistics)


def row_arguments(x: Tensor, rng: DropoutRng, per_thread: int) -> dict[str, Any]:
    """What both passes of a kernel take, if its programs hold whole rows of x."""
    tokens, hidden = x.shape
    width = max(8, 1 << (hidden - 1).bit_length())
    # The interpreter's cost is per program, and a GPU's is in registers.
    elements = max(width, 1 << 15 if triton.knobs.runtime.interpret else min(4 * width, 1 << 10))
    return {
        "tokens": tokens, "seed": rng.seed, "threshold": rng.threshold, "keep_scale": rng.scale,
        "HIDDEN": hidden, "WIDTH": width, "ROWS": elements // width, "DROPOUT": rng.threshold > 0,
        "num_warps": min(max(elements // (32 * per_thread), 1), 16),
    }  # fmt: skip


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, input_bias: Tensor | None, residual: Tensor | None,
        eps: float, rng: DropoutRng, for_backward: bool, per_thread: int,
        copy: Fp8Copy | None, slot: GradientSlot | None,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        out, ctx.slot = torch.empty_like(x), slot
        normalized = torch.empty_like(x) if for_backward else None
        inverse_deviations = x.new_empty(len(x), dtype=torch.float32) if for_backward else None
        ctx.shared = row_arguments(x, rng, per_thread)
        if programs := -(-len(x) // ctx.shared["ROWS"]):
            outputs = (out, target(copy), normalized, inverse_deviations)
            _forward[(programs,)](x, input_bias, residual, weight, bias, *outputs, eps, **ctx.shared)
        ctx.save_for_backward(normalized, inverse_deviations, weight)
        return (out, stand_in(out)) if copy else out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_from_product: Tensor | None = None) -> tuple[Tensor | None, ...]:
        normalized, inverse_deviations, weight = ctx.saved_tensors
        has_bias, has_input_bias, has_residual = ctx.needs_input_grad[2:5]
        copy = ctx.slot.to_fill(normalized.shape) if ctx.slot else None
        d_x = gradient_stand_in(normalized) if copy else torch.empty_like(normalized)
        d_residual = torch.empty_like(normalized) if has_residual else None
        programs = min(-(-len(d_x) // ctx.shared["ROWS"]), _BACKWARD_PROGRAMS)
        partial_sums = d_x.new_empty(programs, 3, d_x.shape[1], dtype=torch.float32)
        if programs:
            inputs = (d_out.contiguous(), d_from_product, normalized, inverse_deviations, weight)
            outputs = (None if copy else d_x, target(copy), d_residual, partial_sums)
            _backward[(programs,)](*inputs, *outputs, **ctx.shared)
        d_weight, d_bias, d_input_bias = partial_sums.sum(0).to(weight.dtype)
        d_biases = d_bias if has_bias else None, d_input_bias if has_input_bias else None
        return d_x, d_weight, *d_biases, d_residual, *[None] * 6


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    input_bias: Tensor | None = None,
    dropout: float = 0.0,
    residual: Tensor | None = None,
    per_thread: int = PER_THREAD,
) -> Tensor:
    """LayerNorm(dropout(x + input_bias) + residual): [tokens, hidden] -> [tokens, hidden]."""
    residual = None if residual is None else residual.contiguous()
    rng = DropoutRng.new(dropout)
    copy = copy_for_reader(weight, x.shape)
    options = (eps, rng, torch.is_grad_enabled(), per_thread, copy, take_slot(x))
    outputs = _LayerNorm.apply(x.contiguous(), weight, bias, input_bias, residual, *options)
    return with_copy(outputs[0], copy, for_product=outputs[1]) if copy else outputs


def project_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor, dropout: float, residual: Tensor,
    norm_weight: Tensor, norm_bias: Tensor, eps: float, per_thread: int = PER_THREAD,
) -> Tensor:  # fmt: skip
    return layer_norm(linear(x, weight), norm_weight, norm_bias, eps, bias, dropout, residual, per_thread)
