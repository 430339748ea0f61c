"""One training step, and the sums of one validation, on every rank."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertforge.kernels.sequences import to_device
from bertforge.train.data.order import Share
from bertforge.train.distributed.engine import Engine
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.objectives.objective import Loss, Metrics


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    grad_norm: float | None
    counts: list[int]
    flags: list[bool]  # whether some rank raised each


def _counts(share: Share, ranks: Ranks) -> Tensor:
    """Of the whole batch."""
    return ranks.sum(to_device(np.array(share.counts), ranks.device))


def _loss_sums(engine: Engine, objective: Loss, part: Any, ranks: Ranks) -> tuple[Tensor, Tensor]:
    ranks.progress.stages += 1
    return objective.loss_sums(engine.model, engine.kernels, part, ranks.device)


def train_step(
    engine: Engine, objective: Loss, share: Share, lr: float, ranks: Ranks, flags: Callable[[], list[bool]] = list
) -> StepResult:
    """The ranks' `flags` travel with the losses, since a vote of their own would wait for the device again."""
    # Divide by the whole batch's counts: a mean of micro-batch means would overweight short ones.
    weights = 1 / _counts(share, ranks).clamp(min=1)
    kinds = len(share.counts)
    sums = torch.zeros(2 * kinds, dtype=torch.float64, device=ranks.device)
    engine.model.train()
    for index, part in enumerate(share.parts, 1):
        losses, correct = _loss_sums(engine, objective, part, ranks)
        engine.accumulate((losses * weights).sum(), is_last=index == len(share.parts))
        sums += torch.cat([losses.detach(), correct])
    from_host = to_device(np.array([*share.counts, *flags()], np.float64), ranks.device)
    grad_norm, totals = engine.update(lr, torch.cat([sums, from_host]))
    counts = [int(count) for count in totals[2 * kinds : 3 * kinds]]
    metrics = objective.metrics(totals[:kinds], totals[kinds : 2 * kinds], counts)
    return StepResult(metrics, grad_norm, counts, [votes > 0 for votes in totals[3 * kinds :]])


def try_micro_batch(engine: Engine, objective: Loss, part: Any, ranks: Ranks) -> None:
    """Forward and backward with no weight, so that the gradient which it adds to the next step is zero."""
    engine.model.train()
    engine.accumulate(_loss_sums(engine, objective, part, ranks)[0].sum() * 0, is_last=False)


@torch.no_grad()
def evaluation_sums(
    engine: Engine, objective: Loss, shares: Iterable[Share], ranks: Ranks
) -> tuple[list[float], list[float], list[int]]:
    """(losses, correct predictions, counts) over all ranks."""
    sums, counts = [], []
    engine.model.eval()
    for share in shares:
        counts.append(_counts(share, ranks))
        sums += [torch.stack(_loss_sums(engine, objective, part, ranks)) for part in share.parts]
    losses, correct = ranks.sum(torch.stack(sums).double().sum(0)).tolist()
    return losses, correct, torch.stack(counts).sum(0).tolist()
