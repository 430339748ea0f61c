"""Casting to FP8 inside other kernels, and on its own.

A kernel rounds its result to bf16 first, so the copy is the same whichever kernel made it, and on sm_89 too, where
Triton goes by way of fp16. A kernel that works on tiles writes the copy both ways round. One that holds whole rows or
ragged sequences cannot write a transpose in wide stores, so it writes only the rows, and `transpose` does the rest.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from bertforge.kernels.fp8 import operands
from bertforge.kernels.fp8.operands import E4M3, E5M2, TOKEN_MULTIPLE, Fp8Copy, Operand, padded

_SLOTS = tl.constexpr(operands.SLOTS)
_PEAK, _SATURATED, _UNDERFLOWED = map(tl.constexpr, (operands.PEAK, operands.SATURATED, operands.UNDERFLOWED))
_E4M3_LARGEST, _E4M3_VANISHING = tl.constexpr(E4M3.largest), tl.constexpr(E4M3.vanishing)
_E5M2_LARGEST, _E5M2_VANISHING = tl.constexpr(E5M2.largest), tl.constexpr(E5M2.vanishing)


class _Rows(NamedTuple):
    rows: Tensor
    scale: Tensor
    statistics: Tensor


class _BothWays(NamedTuple):
    rows: Tensor
    scale: Tensor
    statistics: Tensor
    columns: Tensor


def target(copy: Fp8Copy | None) -> _Rows | _BothWays | None:
    """The copy as a kernel's argument. There are two kinds, as Triton 3.6 takes no None in a tuple."""
    if copy is None:
        return None
    rows = _Rows(copy.rows, copy.scale, copy.operand.statistics)
    return rows if copy.columns is None else _BothWays(*rows, copy.columns)


def tiles_down(tokens: int) -> int:
    return padded(tokens) // TOKEN_MULTIPLE


def launch_on_tiles(kernel: Any, tokens: int, width: int, *arguments: Any, columns: int = 64) -> None:
    """A program for each tile of [padded tokens, width]. A tile's transpose fills whole cache lines of 128 bytes."""
    if tokens:
        sizes = {"WIDTH": width, "ROWS": TOKEN_MULTIPLE, "COLUMNS": columns, "num_warps": 8}
        kernel[(tiles_down(tokens) * -(-width // columns),)](*arguments, tokens, padded(tokens), **sizes)


@triton.jit
def locate_tile(
    tokens: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's (rows [ROWS, 1], columns [1, COLUMNS], mask). Neighbouring programs read the same rows."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = rows < tokens
    if WIDTH % COLUMNS:
        inside &= columns < WIDTH
    return rows, columns, inside


@triton.jit
def to_fp8(Fp8: tl.tuple, x: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tuple]:
    """(x in FP8 and zero where not inside, each element's part in the statistics). The GPU's conversion saturates.

    A program counts in floats, which take fewer instructions, and are exact up to 2**24.
    """
    FORMAT: tl.constexpr = Fp8.rows.dtype.element_ty
    LARGEST: tl.constexpr = _E4M3_LARGEST if FORMAT.is_fp8e4nv() else _E5M2_LARGEST
    VANISHING: tl.constexpr = _E4M3_VANISHING if FORMAT.is_fp8e4nv() else _E5M2_VANISHING
    scaled = tl.where(inside, x.to(tl.float32) * tl.load(Fp8.scale + 1), 0.0)
    magnitudes = tl.abs(scaled)
    underflowed = (magnitudes > 0) & (magnitudes <= VANISHING)
    return scaled.to(FORMAT), (magnitudes, tl.where(magnitudes > LARGEST, 1.0, 0.0), tl.where(underflowed, 1.0, 0.0))


@triton.jit
def no_statistics(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros([ROWS, COLUMNS], tl.float32)
    return zeros, zeros, zeros


@triton.jit
def merge(statistics: tl.tuple, more: tl.tuple) -> tl.tuple:
    """Element by element, so that a loop need not wait for all its threads."""
    return tl.maximum(statistics[0], more[0]), statistics[1] + more[1], statistics[2] + more[2]


@triton.jit
def record(Fp8: tl.tuple, statistics: tl.tuple) -> None:
    """Integer maxima and sums do not depend on the programs' order, so results repeat."""
    Slot = Fp8.statistics + tl.program_id(0) % _SLOTS * 4
    LARGEST: tl.constexpr = _E4M3_LARGEST if Fp8.rows.dtype.element_ty.is_fp8e4nv() else _E5M2_LARGEST
    largest = tl.max(statistics[0])
    peak = largest * tl.load(Fp8.scale)
    underflowed = tl.sum(statistics[2])
    tl.atomic_max(Slot + _PEAK, peak.to(tl.int32, bitcast=True).to(tl.int64), sem="relaxed")
    if largest > LARGEST:
        tl.atomic_add(Slot + _SATURATED, tl.sum(statistics[1]).to(tl.int64), sem="relaxed")
    tl.atomic_add(Slot + _UNDERFLOWED, underflowed.to(tl.int64), underflowed > 0, sem="relaxed")


@triton.jit
def store_rows(Fp8: tl.tuple, at: tl.tensor, x: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Returns the statistics, which are yet to be recorded."""
    values, statistics = to_fp8(Fp8, x, inside)
    tl.store(Fp8.rows + at, values, inside)
    return statistics


@triton.jit
def store_tile(
    Fp8: tl.tuple, x: tl.tensor, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, padded: tl.tensor,
    WIDTH: tl.constexpr, FIRST: tl.constexpr = 0, STRIDE: tl.constexpr = None,
) -> None:  # fmt: skip
    """Both ways round. If the copy is STRIDE wide, these WIDTH columns are those from FIRST on."""
    values, statistics = to_fp8(Fp8, x, inside)
    tl.store(Fp8.rows + rows * (WIDTH if STRIDE is None else STRIDE) + (FIRST + columns), values, inside)
    tl.store(Fp8.columns + (FIRST + columns).to(tl.int64) * padded + rows, values, columns < WIDTH)
    record(Fp8, statistics)


@triton.jit(do_not_specialize=["tokens"])
def fp8_cast(
    X: tl.tensor, Fp8: tl.tuple, tokens: tl.tensor, padded: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = locate_tile(tokens, WIDTH, ROWS, COLUMNS)
    store_tile(Fp8, tl.load(X + rows * WIDTH + columns, inside, 0.0), rows, columns, inside, padded, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def fp8_transpose(
    Rows: tl.tensor, Columns: tl.tensor, tokens: tl.tensor, padded: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, inside = locate_tile(tokens, WIDTH, ROWS, COLUMNS)
    values = tl.load(Rows + rows * WIDTH + columns, inside, 0)
    tl.store(Columns + columns.to(tl.int64) * padded + rows, values, columns < WIDTH)


def cast(x: Tensor, operand: Operand) -> Fp8Copy:
    """Scales [tokens, width], rounds it to the nearest, and adds to the operand's statistics."""
    copy = Fp8Copy.empty(operand, x.shape, both_ways=True, scale=operand.scale_for(x))
    launch_on_tiles(fp8_cast, *x.shape, x.contiguous(), target(copy))
    return copy


def transpose(rows: Tensor) -> Tensor:
    """[tokens, width] -> [width, padded tokens]"""
    tokens, width = rows.shape
    columns = rows.new_empty(width, padded(tokens))
    launch_on_tiles(fp8_transpose, tokens, width, rows.view(torch.uint8), columns.view(torch.uint8), columns=128)
    return columns
