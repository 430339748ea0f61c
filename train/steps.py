"""One training step and one validation, on every rank."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bertforge.kernels.sequences import to_device
from bertforge.preprocessing.shards import Split
from bertforge.train.engine import Engine
from bertforge.train.loader import Share, read_shares, to_micro_batch
from bertforge.train.objective import loss_sums, to_metrics
from bertforge.train.ranks import Ranks

_VALIDATION_ROWS = 16384  # read at a time


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float | None]
    grad_norm: float | None
    masked: int


def _counts(share: Share, ranks: Ranks) -> Tensor:
    """The whole batch's masked tokens and pairs."""
    return ranks.sum(to_device(np.array([share.masked, share.pairs]), ranks.device))


def train_step(engine: Engine, share: Share, lr: float, ranks: Ranks) -> StepResult:
    counts = _counts(share, ranks)
    # Divide by the whole batch's counts: a mean of micro-batch means would overweight short ones.
    weights = 1 / counts.clamp(min=1)
    sums = torch.zeros(2, 2, dtype=torch.float64, device=ranks.device)
    engine.model.train()
    for index, rows in enumerate(share.parts, 1):
        losses, correct = loss_sums(engine.model, to_micro_batch(rows, ranks.device))
        engine.accumulate((losses * weights).sum(), is_last=index == len(share.parts))
        sums += torch.stack([losses.detach(), correct])
    grad_norm = engine.update(lr)
    losses, correct = ranks.sum(sums).cpu()
    return StepResult(to_metrics(losses, correct, counts.cpu()), grad_norm, int(counts[0]))


@torch.no_grad()
def validate(engine: Engine, split: Split, most_tokens: int, ranks: Ranks) -> dict[str, float | None]:
    """Over every row of the split exactly once."""
    sums = torch.zeros(2, 2, dtype=torch.float64, device=ranks.device)
    counts = torch.zeros(2, dtype=torch.int64, device=ranks.device)
    batches = np.array_split(np.arange(len(split)), -(-len(split) // _VALIDATION_ROWS))
    engine.model.eval()
    for share in read_shares(split, batches, ranks, most_tokens):
        counts += _counts(share, ranks)
        for rows in share.parts:
            sums += torch.stack(loss_sums(engine.model, to_micro_batch(rows, ranks.device)))
    losses, correct = ranks.sum(sums).cpu()
    return to_metrics(losses, correct, counts.cpu())
