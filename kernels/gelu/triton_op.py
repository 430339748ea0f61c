"""The erf form of GELU, fused with the bias before it. The backward pass also sums the bias's gradient."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bertforge.kernels.fp8.handover import (
    GradientSlot,
    copy_for_reader,
    gradient_stand_in,
    stand_in,
    take_slot,
    with_copy,
)
from bertforge.kernels.fp8.operands import Fp8Copy
from bertforge.kernels.fp8.triton_op import launch_on_tiles, locate_tile, store_tile, target, tiles_down
from bertforge.kernels.linear import residual_linear

ROWS = 4  # of a program, unless tuning finds better
_COLUMNS = 512
_BACKWARD_PROGRAMS = 256  # for each block of columns


@triton.jit
def gelu_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From one exponential, and in half of erf's instructions. The compiler drops the one that is not used.

    The normal distribution's mass beyond |x| is formula 26.2.17 of Abramowitz and Stegun, with the density's constant
    in the coefficients. It is within 7.5e-8.
    """
    bell = tl.exp2(x * x * -0.7213475204444817)
    t = tl.abs(x) * 0.2316419 + 1.0
    t = tl.rsqrt(t * t)  # 1 / t, without a division's checks of range
    series = ((((0.5307027143 * t - 0.7265760131) * t + 0.7107068707) * t - 0.1422483683) * t + 0.1274147959) * t
    tail = bell * series
    return tl.maximum(x, 0.0) - tl.abs(x) * tail, tl.where(x < 0, tail, 1 - tail) + x * 0.3989422804014327 * bell


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    X: tl.tensor, Bias: tl.tensor, Out: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = rows.to(tl.int64) * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    if Bias is not None:
        x += tl.load(Bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    gelu, _ = gelu_and_slope(x)
    tl.store(Out + at, gelu, inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    DOut: tl.tensor, X: tl.tensor, Bias: tl.tensor, DX: tl.tensor, PartialSums: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    bias = 0.0 if Bias is None else tl.load(Bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    d_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_row in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = first_row + tl.arange(0, ROWS)[:, None]
        at, inside = rows.to(tl.int64) * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        x = tl.load(X + at, inside, 0.0).to(tl.float32) + bias
        _, slope = gelu_and_slope(x)
        d_x = tl.load(DOut + at, inside, 0.0).to(tl.float32) * slope
        tl.store(DX + at, d_x, inside)
        d_bias += d_x
    tl.store(PartialSums + tl.program_id(0) * WIDTH + columns, tl.sum(d_bias, 0)[None, :], columns < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _forward_fp8(
    X: tl.tensor, Bias: tl.tensor, Fp8: tl.tuple, tokens: tl.tensor, padded: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = locate_tile(tokens, WIDTH, ROWS, COLUMNS)
    bias = 0.0 if Bias is None else tl.load(Bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    x = tl.load(X + rows * WIDTH + columns, inside, 0.0)
    gelu, _ = gelu_and_slope(x.to(tl.float32) + bias)
    store_tile(Fp8, gelu.to(x.dtype), rows, columns, inside, padded, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _backward_fp8(
    DOut: tl.tensor, X: tl.tensor, Bias: tl.tensor, Fp8: tl.tuple, PartialSums: tl.tensor,
    tokens: tl.tensor, padded: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = locate_tile(tokens, WIDTH, ROWS, COLUMNS)
    bias = 0.0 if Bias is None else tl.load(Bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    x = tl.load(X + rows * WIDTH + columns, inside, 0.0)
    _, slope = gelu_and_slope(x.to(tl.float32) + bias)
    d_x = tl.load(DOut + rows * WIDTH + columns, inside, 0.0).to(tl.float32) * slope
    store_tile(Fp8, d_x.to(x.dtype), rows, columns, inside, padded, WIDTH)
    own_row = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)
    tl.store(PartialSums + own_row * WIDTH + columns, tl.sum(d_x, 0)[None, :], columns < WIDTH)


class _BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, rows: int, copy: Fp8Copy | None, slot: GradientSlot | None
    ) -> Tensor:
        tokens, width = x.shape
        rows *= 16 if triton.knobs.runtime.interpret else 1  # the interpreter's cost is per program
        ctx.grid = -(-tokens // rows), -(-width // _COLUMNS)
        ctx.shared = {"tokens": tokens, "WIDTH": width, "ROWS": rows, "COLUMNS": _COLUMNS}
        ctx.slot = slot
        ctx.save_for_backward(x, bias)
        if copy:
            launch_on_tiles(_forward_fp8, tokens, width, x, bias, target(copy))
            return stand_in(x)
        out = torch.empty_like(x)
        if tokens:
            _forward[ctx.grid](x, bias, out, **ctx.shared)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias), d_out = ctx.saved_tensors, d_out.contiguous()
        programs = tiles_down(len(x)) if ctx.slot else min(ctx.grid[0], _BACKWARD_PROGRAMS)
        partial_sums = x.new_empty(programs, x.shape[1], dtype=torch.float32)
        if ctx.slot:
            d_x, copy = gradient_stand_in(x), ctx.slot.to_fill(x.shape, both_ways=True)
            launch_on_tiles(_backward_fp8, *x.shape, d_out, x, bias, target(copy), partial_sums)
        else:
            d_x = torch.empty_like(x)
            if programs:
                _backward[programs, ctx.grid[1]](d_out, x, bias, d_x, partial_sums, **ctx.shared)
        return d_x, None if bias is None else partial_sums.sum(0).to(bias.dtype), None, None, None


def bias_gelu(x: Tensor, bias: Tensor | None, rows: int = ROWS, copy: Fp8Copy | None = None) -> Tensor:
    """GELU(x + bias): [tokens, width] -> [tokens, width]. If given a `copy`, it writes only that."""
    return with_copy(_BiasGelu.apply(x.contiguous(), bias, rows, copy, take_slot(x)), copy)


def expand(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int = ROWS) -> tuple[Tensor, Tensor]:
    projected, residual = residual_linear(x, weight, None)
    return bias_gelu(projected, bias, rows, copy_for_reader(weight, projected.shape, both_ways=True)), residual
