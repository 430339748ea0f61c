"""A pre-norm layer's dropout, residual sum and the LayerNorm after it: one pass over memory each way.

Only the total and each row's two statistics are saved. The backward pass adds the gradient that reaches the total from
the later layers. Without dropout the residual and the branch have the same gradient, which is written once.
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
from bertforge.kernels.layer_norm.triton_op import PER_THREAD, row_arguments

_VARYING = ["tokens", "seed", "threshold"]
_BACKWARD_PROGRAMS = 1024  # nearly eight per multiprocessor of an H100; each writes one row of partial sums


@triton.jit(do_not_specialize=_VARYING)
def add_norm_forward(
    Residual: tl.tensor, Branch: tl.tensor, Weight: tl.tensor, Total: tl.tensor, Out: tl.tensor, Fp8: tl.tuple,
    Statistics: tl.tensor, eps: tl.tensor,
    tokens: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, DROPOUT: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, WIDTH)[None, :]
    at = rows[:, None].to(tl.int64) * HIDDEN + columns
    inside = (rows[:, None] < tokens) & (columns < HIDDEN)

    weight = tl.load(Weight + columns, columns < HIDDEN, 0.0).to(tl.float32)
    total = tl.load(Residual + at, inside, 0.0)
    if Branch is not None:
        branch = tl.load(Branch + at, inside, 0.0).to(tl.float32)
        if DROPOUT:
            branch = tl.where(keep_features(seed, threshold, rows, WIDTH), branch * keep_scale, 0.0)
        total = (total.to(tl.float32) + branch).to(total.dtype)  # rounded, as the backward pass will read it
        tl.store(Total + at, total, inside)

    x = total.to(tl.float32)
    mean = tl.sum(x, 1)[:, None] / HIDDEN
    centred = tl.where(columns < HIDDEN, x - mean, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / HIDDEN + eps)
    out = (centred * inverse_deviation * weight).to(total.dtype)
    if Fp8 is None:
        tl.store(Out + at, out, inside)
    else:
        record(Fp8, store_rows(Fp8, at, out, inside))
    tl.store(Statistics + 2 * rows[:, None], mean, rows[:, None] < tokens)
    tl.store(Statistics + 2 * rows[:, None] + 1, inverse_deviation, rows[:, None] < tokens)


@triton.jit(do_not_specialize=_VARYING)
def add_norm_backward(
    DTotal: tl.tensor, DOut: tl.tensor, Total: tl.tensor, Statistics: tl.tensor, Weight: tl.tensor,
    DResidual: tl.tensor, DBranch: tl.tensor, Fp8: tl.tuple, PartialSums: tl.tensor,
    tokens: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, DROPOUT: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, WIDTH)[None, :]
    weight = tl.load(Weight + columns, columns < HIDDEN, 0.0).to(tl.float32)
    d_weight = tl.zeros([ROWS, WIDTH], tl.float32)
    statistics = no_statistics(ROWS, WIDTH)
    for first_row in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = first_row + tl.arange(0, ROWS)
        at = rows[:, None].to(tl.int64) * HIDDEN + columns
        inside = (rows[:, None] < tokens) & (columns < HIDDEN)
        # Every load comes before the first sum, which waits for all the program's threads.
        d_total = tl.load(DTotal + at, inside, 0.0).to(tl.float32)
        d_out = tl.load(DOut + at, inside, 0.0).to(tl.float32)
        total = tl.load(Total + at, inside, 0.0).to(tl.float32)
        mean = tl.load(Statistics + 2 * rows[:, None], rows[:, None] < tokens, 0.0)
        inverse_deviation = tl.load(Statistics + 2 * rows[:, None] + 1, rows[:, None] < tokens, 0.0)

        normalized = (total - mean) * inverse_deviation
        d_normalized = d_out * weight
        along = tl.sum(d_normalized * normalized, 1)[:, None] / HIDDEN
        d_total += (d_normalized - tl.sum(d_normalized, 1)[:, None] / HIDDEN - normalized * along) * inverse_deviation
        tl.store(DResidual + at, d_total, inside)
        d_branch = d_total
        if DROPOUT:
            d_branch = tl.where(keep_features(seed, threshold, rows, WIDTH), d_total * keep_scale, 0.0)
        if Fp8 is not None:
            statistics = merge(statistics, store_rows(Fp8, at, d_branch.to(DOut.dtype.element_ty), inside))
        elif DROPOUT:
            tl.store(DBranch + at, d_branch, inside)
        d_weight += d_out * normalized
    tl.store(PartialSums + tl.program_id(0) * HIDDEN + columns, tl.sum(d_weight, 0)[None, :], columns < HIDDEN)
    if Fp8 is not None:
        record(Fp8, statistics)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, branch: Tensor | None, weight: Tensor, eps: float, rng: DropoutRng, per_thread: int,
        copy: Fp8Copy | None, slot: GradientSlot | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        total = None if branch is None else torch.empty_like(residual)
        out = stand_in(residual) if copy else torch.empty_like(residual)
        statistics = residual.new_empty(len(residual), 2, dtype=torch.float32)
        ctx.shared, ctx.slot = row_arguments(residual, rng, per_thread), slot
        if programs := -(-len(residual) // ctx.shared["ROWS"]):
            outputs = (total, None if copy else out, target(copy), statistics)
            add_norm_forward[(programs,)](residual, branch, weight, *outputs, eps, **ctx.shared)
        total = residual.view_as(residual) if total is None else total
        ctx.save_for_backward(total, statistics, weight)
        return total, out

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_out: Tensor) -> tuple[Tensor | None, ...]:
        total, statistics, weight = ctx.saved_tensors
        d_residual = torch.empty_like(total)
        copy = ctx.slot.to_fill(total.shape) if ctx.slot else None
        d_dropped = torch.empty_like(total) if ctx.shared["DROPOUT"] and not copy else None
        programs = min(-(-len(total) // ctx.shared["ROWS"]), _BACKWARD_PROGRAMS)
        partial_sums = total.new_empty(programs, total.shape[1], dtype=torch.float32)
        if programs:
            inputs = (d_total.contiguous(), d_out.contiguous(), total, statistics, weight)
            add_norm_backward[(programs,)](*inputs, d_residual, d_dropped, target(copy), partial_sums, **ctx.shared)
        d_branch = d_residual if d_dropped is None else d_dropped
        if copy:
            d_branch = gradient_stand_in(total)
        d_weight = partial_sums.sum(0).to(weight.dtype)
        return d_residual, d_branch if ctx.needs_input_grad[1] else None, d_weight, *[None] * 5


def add_norm(
    residual: Tensor, branch: Tensor | None, dropout: float, weight: Tensor, eps: float, per_thread: int = PER_THREAD
) -> tuple[Tensor, Tensor]:
    """(total, LayerNorm(total)), where total = residual + dropout(branch). All four are [tokens, hidden].

    If the norm feeds an FP8 product, only its FP8 copy is written.
    """
    copy, slot = copy_for_reader(weight, residual.shape), take_slot(branch)
    rng = DropoutRng.new(0.0 if branch is None else dropout)
    branch = None if branch is None else branch.contiguous()
    total, out = _AddNorm.apply(residual.contiguous(), branch, weight, eps, rng, per_thread, copy, slot)
    return total, with_copy(out, copy)
