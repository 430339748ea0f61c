"""The two pretraining losses. They are kept as sums, so that any division of a batch adds up to the same result."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertforge.preprocessing.pairs import NO_PAIR
from bertforge.train.loader import MicroBatch


def loss_sums(model: nn.Module, micro: MicroBatch) -> tuple[Tensor, Tensor]:
    """(summed losses, correct predictions), each [2]: for the masked tokens and for the pairs."""
    losses, correct = [], []
    for logits, targets in zip(model(micro.batch, micro.masked), (micro.masked_ids, micro.pair_labels), strict=True):
        losses.append(F.cross_entropy(logits.float(), targets, ignore_index=NO_PAIR, reduction="sum"))
        correct.append((logits.detach().max(-1).indices == targets).sum())
    return torch.stack(losses), torch.stack(correct)


def to_metrics(losses: Tensor, correct: Tensor, counts: Tensor) -> dict[str, float | None]:
    """Means over `counts` (masked tokens, pairs). With none, the loss is zero and the accuracy unknown."""
    metrics: dict[str, float | None] = {"loss": float((losses / counts.clamp(min=1)).sum())}
    for name, loss, hits, count in zip(("mlm", "nsp"), losses.tolist(), correct.tolist(), counts.tolist(), strict=True):
        metrics[f"{name}_loss"] = loss / max(count, 1)
        metrics[f"{name}_accuracy"] = hits / count if count else None
    return metrics
