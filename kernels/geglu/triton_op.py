"""GeGLU in one pass each way. Only its input is saved: the backward pass computes GELU again.

The output is cut into short rows of up to 64, and a program takes a run of them, across the ends of tokens. So widths
such as 1,152 and 2,624 leave no thread idle.
"""

from __future__ import annotations

import math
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
from bertforge.kernels.fp8.triton_op import launch_on_tiles, locate_tile, store_tile, target
from bertforge.kernels.gelu.triton_op import gelu_and_slope
from bertforge.kernels.linear import linear

BLOCK = 1024  # elements of a program, unless tuning finds better


@triton.jit
def _locate(
    tokens: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's (offsets in the output, offsets in the input's first half, mask). COLUMNS divides WIDTH."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = rows // (WIDTH // COLUMNS)
    out_at = rows * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return out_at, out_at + token * WIDTH, token < tokens


@triton.jit(do_not_specialize=["tokens"])
def geglu_forward(
    X: tl.tensor, Out: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    out_at, at, inside = _locate(tokens, WIDTH, ROWS, COLUMNS)
    first = tl.load(X + at, inside).to(tl.float32)
    second = tl.load(X + WIDTH + at, inside).to(tl.float32)
    gelu, _ = gelu_and_slope(first)
    tl.store(Out + out_at, gelu * second, inside)


@triton.jit(do_not_specialize=["tokens"])
def geglu_backward(
    DOut: tl.tensor, X: tl.tensor, DX: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    out_at, at, inside = _locate(tokens, WIDTH, ROWS, COLUMNS)
    first = tl.load(X + at, inside).to(tl.float32)
    second = tl.load(X + WIDTH + at, inside).to(tl.float32)
    d_out = tl.load(DOut + out_at, inside).to(tl.float32)
    gelu, slope = gelu_and_slope(first)
    tl.store(DX + at, d_out * second * slope, inside)
    tl.store(DX + WIDTH + at, d_out * gelu, inside)


@triton.jit(do_not_specialize=["tokens"])
def geglu_forward_fp8(
    X: tl.tensor, Fp8: tl.tuple, tokens: tl.tensor, padded: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = locate_tile(tokens, WIDTH, ROWS, COLUMNS)
    at = rows * (2 * WIDTH) + columns
    first, second = tl.load(X + at, inside, 0.0), tl.load(X + WIDTH + at, inside, 0.0)
    gelu, _ = gelu_and_slope(first.to(tl.float32))
    store_tile(Fp8, (gelu * second.to(tl.float32)).to(first.dtype), rows, columns, inside, padded, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def geglu_backward_fp8(
    DOut: tl.tensor, X: tl.tensor, Fp8: tl.tuple, tokens: tl.tensor, padded: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = locate_tile(tokens, WIDTH, ROWS, COLUMNS)
    at = rows * (2 * WIDTH) + columns
    first, second = tl.load(X + at, inside, 0.0), tl.load(X + WIDTH + at, inside, 0.0)
    d_out = tl.load(DOut + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    gelu, slope = gelu_and_slope(first.to(tl.float32))
    d_first, d_second = (d_out * second.to(tl.float32) * slope).to(first.dtype), (d_out * gelu).to(first.dtype)
    store_tile(Fp8, d_first, rows, columns, inside, padded, WIDTH, FIRST=0, STRIDE=2 * WIDTH)
    store_tile(Fp8, d_second, rows, columns, inside, padded, WIDTH, FIRST=WIDTH, STRIDE=2 * WIDTH)


class _Geglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: int, copy: Fp8Copy | None, slot: GradientSlot | None) -> Tensor:
        shape = len(x), x.shape[1] // 2
        out, ctx.slot = stand_in(x, shape) if copy else x.new_empty(shape), slot
        block *= 32 if triton.knobs.runtime.interpret else 1  # the interpreter's cost is per program
        columns = math.gcd(out.shape[1], 64)
        ctx.grid = (-(-out.numel() // block),)
        ctx.shared = {"tokens": len(x), "WIDTH": out.shape[1], "ROWS": block // columns, "COLUMNS": columns}
        if copy:
            launch_on_tiles(geglu_forward_fp8, *shape, x, target(copy))
        elif len(x):
            geglu_forward[ctx.grid](x, out, **ctx.shared)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        if ctx.slot:
            copy = ctx.slot.to_fill(x.shape, both_ways=True)
            launch_on_tiles(geglu_backward_fp8, *d_out.shape, d_out.contiguous(), x, target(copy))
            return gradient_stand_in(x), None, None, None
        d_x = torch.empty_like(x)
        if len(x):
            geglu_backward[ctx.grid](d_out.contiguous(), x, d_x, **ctx.shared)
        return d_x, None, None, None


def geglu(x: Tensor, block: int = BLOCK, copy: Fp8Copy | None = None) -> Tensor:
    """GELU(first half) * second half: [tokens, 2 x width] -> [tokens, width]. Given a `copy`, it writes only that."""
    if x.shape[1] % 2:
        raise ValueError(f"GeGLU cannot halve {x.shape[1]} columns")
    return with_copy(_Geglu.apply(x.contiguous(), block, copy, take_slot(x)), copy)


def gated_expand(x: Tensor, weight: Tensor, block: int = BLOCK) -> Tensor:
    """GeGLU of a linear layer: [tokens, hidden] and [2 x width, hidden] -> [tokens, width]."""
    projected = linear(x, weight)
    return geglu(projected, block, copy_for_reader(weight, (len(x), projected.shape[1] // 2), both_ways=True))
