"""Pretraining's objective: the masked tokens and the pair labels of a shard set's rows."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from bertforge.kernels.sequences import to_device
from bertforge.kernels.sets import Kernels
from bertforge.model import pretraining
from bertforge.preprocessing.hashing import hash64
from bertforge.preprocessing.ragged import from_arrow, to_arrow
from bertforge.preprocessing.shards.format import ShardSet
from bertforge.train.data import loader
from bertforge.train.data.fresh_masks import MaskSchedule, with_fresh_masks
from bertforge.train.data.order import RankBatch, rows_at
from bertforge.train.data.short_rows import cut_rows, longest_row
from bertforge.train.distributed.engine import Engine
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.objectives.objective import Metrics, Validation
from bertforge.train.settings import ShortRowSettings

_VALIDATION_ROWS = 16384  # read at a time


class MaskedLmLoss:
    loss_weights: tuple[float, ...] = (1.0, 1.0)  # of the masked tokens, and of the pairs

    def __init__(self, seq_len: int, mask_rate: float) -> None:
        self.seq_len, self.mask_rate = seq_len, mask_rate

    def largest_micro_batch(self, rows: int, max_tokens: int) -> pa.Table:
        rows = min(rows, max_tokens // self.seq_len)
        lengths = np.full(rows, self.seq_len)
        counts = np.full(rows, min(self.seq_len, int(1.1 * self.mask_rate * self.seq_len) + 1))
        positions = to_arrow(np.tile(np.arange(counts[0]), rows), counts)
        columns = {"input_ids": to_arrow(np.arange(lengths.sum()) % 5, lengths), "b_start": lengths}
        columns |= {"masked_positions": positions, "masked_ids": to_arrow(np.ones(counts.sum(), int), counts)}
        return pa.table(columns | {"next_sentence_label": np.zeros(rows, np.int8), "seed": np.arange(rows)})

    def tokens_in(self, micro_batch: pa.Table) -> int:
        return len(from_arrow(micro_batch["input_ids"])[0])

    def loss_sums(
        self, model: nn.Module, kernels: Kernels, micro_batch: pa.Table, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        micro = loader.collate(micro_batch, device)
        return pretraining.loss_sums(kernels, model(micro.batch, micro.masked), micro.masked_ids, micro.pair_labels)

    def metrics(self, losses: list[float], correct: list[float], counts: list[float]) -> Metrics:
        """With no masked token or no pair, that loss is zero and its accuracy unknown."""
        means = [loss / max(count, 1) for loss, count in zip(losses, counts, strict=True)]
        metrics: Metrics = {"loss": sum(mean * weight for mean, weight in zip(means, self.loss_weights, strict=True))}
        for name, mean, hits, count in zip(("mlm", "nsp"), means, correct, counts, strict=False):
            metrics[f"{name}_loss"] = mean
            metrics[f"{name}_accuracy"] = hits / count if count else None
        return metrics


class MaskedLmObjective(MaskedLmLoss):
    """Without `masks` it trains on the shards' own. Validation always does, and on whole rows.

    The other objectives of pretraining read the same rows, each of which gets a `seed` for whatever is drawn for it.
    """

    scores_pairs = True  # false for a model with no pair head

    def __init__(self, shards: ShardSet, seed: int, masks: MaskSchedule | None, short_rows: ShortRowSettings) -> None:
        stored_rate = shards.settings["mask_rate"]
        super().__init__(shards.seq_len, max(stored_rate, masks.first_rate, masks.last_rate) if masks else stored_rate)
        self.shards, self._masks, self._short_rows = shards, masks, short_rows
        self.training_mask_rate: float = masks.at(0.5).rate if masks else stored_rate  # on average
        self._seed = int(hash64(seed, shards.seq_len)[0])
        self.fingerprint, self.can_validate = shards.fingerprint, bool(shards.validation)
        self.unigram_loss: float | None = shards.unigram_loss

    def prepare(self, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
        pass

    def passes(self, rows: int) -> float:
        """Over the original text, which the shards hold several times."""
        return rows / len(self.shards.train) * self.shards.settings["dupe_factor"]

    def describe(self, rows: int) -> str:
        tokens = rows / len(self.shards.train) * self.shards.train.tokens
        return f"about {tokens:,.0f} tokens, {self.passes(rows):,.2f} passes over the original text"

    def warnings(self, batch_size: int) -> Iterator[str]:
        yield from self.shards.warnings()
        if batch_size > len(self.shards.train):
            yield f"a batch is over all {len(self.shards.train):,} rows of {self.shards.folder}: lower batch_size"
        if not self.can_validate:
            yield f"{self.shards.folder} has no validation rows, so this run is not validated"

    def rows_from(self, place: int, count: int) -> np.ndarray:
        """The batch that follows `place` rows taken, as numbers of training rows."""
        return rows_at(len(self.shards.train), self._seed, place, count, self.shards.batch_rows)

    def first_lengths(self, count: int) -> np.ndarray:
        return self.shards.train.lengths(self.rows_from(0, count))

    def with_counts(self, batch: RankBatch) -> RankBatch:
        """With a count for each of this objective's losses. The loader's are of the masked tokens and the pairs."""
        return batch if self.scores_pairs else dataclasses.replace(batch, counts=[batch.counts[0], 0])

    def read_batch(
        self, place: int, count: int, progress: float, ranks: Ranks, max_tokens: int, lengths: np.ndarray | None = None
    ) -> RankBatch:
        longest = longest_row(self._short_rows, progress, self.seq_len)

        def edit(rows: pa.Table, places: np.ndarray) -> pa.Table:
            seeds = hash64(self._seed, place + places)
            if self._masks:
                rows = with_fresh_masks(rows, seeds, self._masks.at(progress), self.shards.tokenizer)
            rows = rows.append_column("seed", pa.array(seeds))
            return cut_rows(rows, longest) if longest < self.seq_len else rows

        rows = self.rows_from(place, count)
        return self.with_counts(loader.read_batch(self.shards.train, rows, ranks, max_tokens, edit, lengths))

    def _validation_batch(self, numbers: np.ndarray, ranks: Ranks, max_tokens: int) -> RankBatch:
        def edit(rows: pa.Table, places: np.ndarray) -> pa.Table:
            return rows.append_column("seed", pa.array(numbers[places]))

        return self.with_counts(loader.read_batch(self.shards.validation, numbers, ranks, max_tokens, edit))

    @torch.no_grad()
    def validate(self, engine: Engine, max_tokens: int, ranks: Ranks) -> Validation:
        """Over every row exactly once."""
        count, sums, counts = len(self.shards.validation), [], []
        engine.model.eval()
        for numbers in np.array_split(np.arange(count), -(-count // _VALIDATION_ROWS)):
            batch = self._validation_batch(numbers, ranks, max_tokens)
            counts.append(batch.counts)
            for micro_batch in batch.micro_batches:
                ranks.note_progress()
                sums.append(torch.stack(self.loss_sums(engine.model, engine.kernels, micro_batch, ranks.device)))
        losses, correct = ranks.all_reduce(torch.stack(sums).double().sum(0)).tolist()
        totals = ranks.all_reduce(to_device(np.sum(counts, 0), ranks.device)).tolist()
        return self.judge(self.metrics(losses, correct, totals))

    def judge(self, metrics: Metrics) -> Validation:
        summary = f"masked-LM loss {metrics['mlm_loss']:.3f}, accuracy {100 * (metrics['mlm_accuracy'] or 0):.1f}%"
        return Validation(metrics, metrics["mlm_loss"] or None, summary)
