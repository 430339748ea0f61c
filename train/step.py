"""One training step: forward and backward on each micro-batch, and one update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from bertforge.kernels.sequences import to_device
from bertforge.train.data.order import RankBatch
from bertforge.train.distributed.engine import Engine
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.distributed.shared_scales import Fp8Losses
from bertforge.train.objectives.objective import Loss, Metrics


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    grad_norm: float | None  # None if it was not finite, and the update was skipped
    counts: list[int]  # for each loss, how many predictions the whole batch has
    flags: list[bool]  # for each flag, whether some rank raised it
    fp8_losses: Fp8Losses | None


def train_step(
    engine: Engine,
    objective: Loss,
    batch: RankBatch,
    lr: float,
    ranks: Ranks,
    flags: Callable[[], Sequence[bool]] = tuple,
) -> StepResult:
    """Forward and backward on each of this rank's micro-batches, and then one update."""
    # Divide by the whole batch's counts: a mean of micro-batch means would overweight short ones.
    batch_counts = ranks.all_reduce(to_device(np.array(batch.counts), ranks.device))
    loss_weights = to_device(np.array(objective.loss_weights, np.float32), ranks.device) / batch_counts.clamp(min=1)
    sums = torch.zeros(2 * len(batch.counts), dtype=torch.float64, device=ranks.device)

    engine.model.train()
    with engine.passes():
        for index, micro_batch in enumerate(batch.micro_batches, 1):
            ranks.note_progress()
            losses, correct = objective.loss_sums(engine.model, engine.kernels, micro_batch, ranks.device)  # forward
            engine.accumulate((losses * loss_weights).sum(), is_last=index == len(batch.micro_batches))  # backward
            sums += torch.cat([losses.detach(), correct])

    # All that the host needs comes back with the update, so that it waits for the device only once a step.
    from_host = to_device(np.array([*batch.counts, *flags()], np.float64), ranks.device)
    grad_norm, totals = engine.update(lr, torch.cat([sums, from_host]))
    loss_sums, hits, counts, votes = np.split(totals, len(batch.counts) * np.arange(1, 4))
    metrics = objective.metrics(loss_sums.tolist(), hits.tolist(), counts.tolist())
    fp8_losses = engine.fp8.losses if engine.fp8 else None
    return StepResult(metrics, grad_norm, counts.astype(int).tolist(), (votes > 0).tolist(), fp8_losses)
