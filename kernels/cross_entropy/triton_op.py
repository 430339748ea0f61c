"""Cross-entropy in fp32 arithmetic on 16-bit logits, which are never copied. One pass also finds each row's best."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["count"])
def _forward(
    Logits: tl.tensor, Targets: tl.tensor, Losses: tl.tensor, LogSums: tl.tensor, Best: tl.tensor, count: tl.tensor,
    CLASSES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    Logits += tl.minimum(rows, count - 1).to(tl.int64) * CLASSES
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    best = tl.zeros([ROWS], tl.int32)
    for first in range(0, CLASSES, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        logits = tl.load(Logits[:, None] + columns, columns < CLASSES, 0.0).to(tl.float32)
        logits = tl.where(columns < CLASSES, logits, float("-inf"))
        highest, place = tl.max(logits, 1, return_indices=True)
        best = tl.where(highest > peak, first + place, best)
        new_peak = tl.maximum(peak, highest)
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak[:, None]), 1)
        peak = new_peak
    log_sum = peak + tl.log(total)
    target = tl.load(Targets + rows, rows < count, -1)
    chosen = tl.load(Logits + target, target >= 0, 0.0).to(tl.float32)
    tl.store(Losses + rows, tl.where(target >= 0, log_sum - chosen, 0.0), rows < count)
    tl.store(LogSums + rows, log_sum, rows < count)
    tl.store(Best + rows, best, rows < count)


@triton.jit(do_not_specialize=["count"])
def _backward(
    DLosses: tl.tensor, Logits: tl.tensor, Targets: tl.tensor, LogSums: tl.tensor, DLogits: tl.tensor, count: tl.tensor,
    CLASSES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = rows.to(tl.int64) * CLASSES + columns, (rows < count) & (columns < CLASSES)
    target = tl.load(Targets + rows, rows < count, -1)
    chances = tl.exp(tl.load(Logits + at, inside, 0.0).to(tl.float32) - tl.load(LogSums + rows, rows < count, 0.0))
    d_loss = tl.load(DLosses + rows, target >= 0, 0.0)
    tl.store(DLogits + at, tl.where(columns == target, chances - 1, chances) * d_loss, inside)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        count, classes = logits.shape
        rows = 32 if triton.knobs.runtime.interpret else 1  # the interpreter's cost is per program
        columns = min(4096, 1 << (classes - 1).bit_length())
        ctx.grid = -(-count // rows), -(-classes // columns)
        ctx.shared = {"count": count, "CLASSES": classes, "ROWS": rows, "COLUMNS": columns}
        losses, log_sums = (logits.new_empty(count, dtype=torch.float32) for _ in range(2))
        best = torch.empty_like(targets)
        if count:
            _forward[ctx.grid[:1]](logits, targets, losses, log_sums, best, **ctx.shared)
        ctx.save_for_backward(logits, targets, log_sums)
        ctx.mark_non_differentiable(best)
        return losses, best

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor, _: Tensor) -> tuple[Tensor, None]:
        logits, targets, log_sums = ctx.saved_tensors
        d_logits = torch.empty_like(logits)
        if len(logits):
            _backward[ctx.grid](d_losses.contiguous(), logits, targets, log_sums, d_logits, **ctx.shared)
        return d_logits, None


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, classes], [rows] -> each row's loss, which is zero for a negative target, and its likeliest class."""
    return _CrossEntropy.apply(logits.contiguous(), targets.contiguous())
