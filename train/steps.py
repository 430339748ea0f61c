"""One training step and one validation, on every rank."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bertforge.kernels.sequences import to_device
from bertforge.model.batch import Batch
from bertforge.model.pretraining import loss_sums
from bertforge.preprocessing.shards import Split
from bertforge.train.engine import Engine
from bertforge.train.loader import MicroBatch, Share, read_shares, to_micro_batch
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


def _loss_sums(engine: Engine, micro: MicroBatch, ranks: Ranks) -> tuple[Tensor, Tensor]:
    ranks.progress.stages += 1
    return loss_sums(engine.kernels, engine.model(micro.batch, micro.masked), micro.masked_ids, micro.pair_labels)


def _to_metrics(losses: Tensor, correct: Tensor, counts: Tensor) -> dict[str, float | None]:
    """Means over `counts` (masked tokens, pairs). With none, the loss is zero and the accuracy unknown."""
    metrics: dict[str, float | None] = {"loss": float((losses / counts.clamp(min=1)).sum())}
    for name, loss, hits, count in zip(("mlm", "nsp"), losses.tolist(), correct.tolist(), counts.tolist(), strict=True):
        metrics[f"{name}_loss"] = loss / max(count, 1)
        metrics[f"{name}_accuracy"] = hits / count if count else None
    return metrics


def train_step(engine: Engine, share: Share, lr: float, ranks: Ranks) -> StepResult:
    counts = _counts(share, ranks)
    # Divide by the whole batch's counts: a mean of micro-batch means would overweight short ones.
    weights = 1 / counts.clamp(min=1)
    sums = torch.zeros(2, 2, dtype=torch.float64, device=ranks.device)
    engine.model.train()
    for index, rows in enumerate(share.parts, 1):
        losses, correct = _loss_sums(engine, to_micro_batch(rows, ranks.device), ranks)
        engine.accumulate((losses * weights).sum(), is_last=index == len(share.parts))
        sums += torch.stack([losses.detach(), correct])
    grad_norm = engine.update(lr)
    losses, correct = ranks.sum(sums).cpu()
    return StepResult(_to_metrics(losses, correct, counts.cpu()), grad_norm, int(counts[0]))


def try_largest_micro_batch(engine: Engine, rows: int, seq_len: int, mask_rate: float, ranks: Ranks) -> None:
    """Forward and backward on full rows with no weight, so that the gradient which it adds to the next step is zero."""
    lengths, tokens = np.full(rows, seq_len), rows * seq_len
    batch = Batch.of(np.arange(tokens) % 5, lengths, lengths, ranks.device)
    masked = torch.arange(min(tokens, int(1.1 * mask_rate * tokens) + 1), device=ranks.device)
    engine.model.train()
    losses, _ = _loss_sums(engine, MicroBatch(batch, masked, batch.ids[masked], batch.segments[:rows]), ranks)
    engine.accumulate(losses.sum() * 0, is_last=False)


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
            sums += torch.stack(_loss_sums(engine, to_micro_batch(rows, ranks.device), ranks))
    losses, correct = ranks.sum(sums).cpu()
    return _to_metrics(losses, correct, counts.cpu())
