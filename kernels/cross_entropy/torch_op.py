"""Cross-entropy in plain PyTorch, a few rows at a time: no fp32 copy of the logits is kept, and they fit a cache."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -1  # a target with no loss


def _row_blocks(logits: Tensor) -> Iterator[slice]:
    rows = max(1, (1 << 19 if logits.device.type == "cpu" else 1 << 25) // logits.shape[1])
    return (slice(start, start + rows) for start in range(0, len(logits), rows))


def _argmax(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu":  # NumPy's is vectorised, and PyTorch's is not
        return torch.from_numpy(logits.float().numpy().argmax(1))
    return logits.argmax(1)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        counted, columns = targets >= 0, targets.clamp(min=0)[:, None]
        losses, best = logits.new_empty(len(logits), dtype=torch.float32), torch.empty_like(targets)
        for rows in _row_blocks(logits):
            losses[rows] = -logits[rows].log_softmax(1, dtype=torch.float32).gather(1, columns[rows])[:, 0]
            best[rows] = _argmax(logits[rows])
        ctx.save_for_backward(logits, counted, columns)
        ctx.mark_non_differentiable(best)
        return losses.where(counted, 0.0), best

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor, _: Tensor) -> tuple[Tensor, None]:
        logits, counted, columns = ctx.saved_tensors
        d_logits, factors = torch.empty_like(logits), d_losses.where(counted, 0.0)[:, None]
        minus_ones = torch.full_like(factors, -1.0)
        for rows in _row_blocks(logits):
            errors = logits[rows].softmax(1, dtype=torch.float32).scatter_add_(1, columns[rows], minus_ones[rows])
            torch.mul(errors, factors[rows], out=d_logits[rows])
        return d_logits, None


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, classes], [rows] -> each row's loss, which is zero for a negative target, and its likeliest class."""
    return _CrossEntropy.apply(logits, targets)


def reference_cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="none"), logits.argmax(1)
