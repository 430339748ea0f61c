"""Replaced-token detection: a generator learns masked LM, and the model learns which tokens it changed.

The model learns from every token, and not from the masked ones alone. It ends with no masked-LM head and no pooler.
"""

import dataclasses
import math

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertforge.kernels.sequences import to_device
from bertforge.kernels.sets import Kernels
from bertforge.preprocessing.hashing import hash64
from bertforge.preprocessing.ragged import from_arrow
from bertforge.preprocessing.shards.format import ShardSet
from bertforge.train.data import loader
from bertforge.train.data.fresh_masks import MaskSchedule
from bertforge.train.data.order import RankBatch
from bertforge.train.objectives.masked_lm import MaskedLmObjective
from bertforge.train.objectives.objective import Metrics, Validation
from bertforge.train.settings import ObjectiveSettings, ShortRowSettings

_SAMPLES = 1 << 40  # no position is this large, so the samples' seeds are not the masks' own


def sample_seeds(rows: pa.Table) -> np.ndarray:
    """For each masked token, from its row's seed and its position in that row as it is stored."""
    positions, counts = from_arrow(rows["masked_positions"])
    if "first_position" in rows.column_names:
        positions = positions + np.repeat(rows["first_position"].to_numpy(), counts)
    return hash64(np.repeat(rows["seed"].to_numpy(), counts), _SAMPLES, positions).view(np.int64)


def _entropy(share: float) -> float:
    return -sum(part * math.log(part) for part in (share, 1 - share) if part > 0)


class RtdObjective(MaskedLmObjective):
    def __init__(
        self,
        shards: ShardSet,
        seed: int,
        masks: MaskSchedule | None,
        short_rows: ShortRowSettings,
        settings: ObjectiveSettings,
    ) -> None:
        super().__init__(shards, seed, masks, short_rows)
        self._temperature = settings.temperature
        # The third is no loss: it counts the replaced tokens, and those of them that were caught.
        self.loss_weights = (1.0, settings.detection_weight, 0.0)

    def with_counts(self, batch: RankBatch) -> RankBatch:
        tokens = sum(map(self.tokens_in, batch.micro_batches))
        return dataclasses.replace(batch, counts=[batch.counts[0], tokens, tokens])

    def loss_sums(
        self, model: nn.Module, kernels: Kernels, micro_batch: pa.Table, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        micro, seeds = loader.collate(micro_batch, device), to_device(sample_seeds(micro_batch), device)
        generator_logits, samples, logits = model(micro.batch, micro.masked, seeds, self._temperature)
        token_losses, best_tokens = kernels.cross_entropy(generator_logits, micro.masked_ids)

        # A sample that is the original token counts as not replaced. A filler's one token counts for nothing.
        is_replaced = torch.zeros_like(logits, dtype=torch.bool).scatter(0, micro.masked, samples != micro.masked_ids)
        tokens = self.tokens_in(micro_batch)
        logits, is_replaced = logits[:tokens].float(), is_replaced[:tokens]
        detection_loss = F.binary_cross_entropy_with_logits(logits, is_replaced.float(), reduction="sum")

        is_right = (logits > 0) == is_replaced
        correct = (best_tokens == micro.masked_ids).sum(), is_right.sum(), (is_right & is_replaced).sum()
        return torch.stack([token_losses.sum(), detection_loss, is_replaced.float().sum()]), torch.stack(correct)

    def metrics(self, losses: list[float], correct: list[float], counts: list[float]) -> Metrics:
        """The masked-LM figures are the generator's. The baseline is the loss of a model that ignores the text."""
        (masked, tokens, _), replaced = counts, losses[2]
        mlm_loss, rtd_loss, replaced_share = (loss / max(count, 1) for loss, count in zip(losses, counts, strict=True))
        return {
            "loss": mlm_loss + self.loss_weights[1] * rtd_loss,
            "mlm_loss": mlm_loss,
            "mlm_accuracy": correct[0] / masked if masked else None,
            "rtd_loss": rtd_loss,
            "rtd_baseline": _entropy(replaced_share),
            "rtd_accuracy": correct[1] / tokens if tokens else None,
            "rtd_recall": correct[2] / replaced if replaced else None,
            "replaced_share": replaced_share,
        }

    def judge(self, metrics: Metrics) -> Validation:
        """No step is the best by its loss: detection gets harder as the generator learns."""
        summary = "detection loss {rtd_loss:.3f} (baseline {rtd_baseline:.3f}), generator's loss {mlm_loss:.3f}"
        return Validation(metrics, None, summary.format(**metrics))
