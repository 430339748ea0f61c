"""From shard rows to this rank's micro-batches."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bertforge.kernels.sequences import to_device
from bertforge.model.batch import Batch
from bertforge.preprocessing.ragged import from_arrow, offsets_of
from bertforge.preprocessing.rows.pairs import NO_PAIR
from bertforge.preprocessing.shards.split import Split
from bertforge.train.data.order import RankBatch, split_batch
from bertforge.train.distributed.ranks import Ranks

Edit = Callable[[pa.Table, np.ndarray], pa.Table]  # takes rows and their places in the batch


@dataclass(frozen=True)
class ModelInputs:
    batch: Batch
    masked: Tensor  # [masked], on the flat token axis
    masked_ids: Tensor  # [masked]
    pair_labels: Tensor  # [sequences]


def collate(rows: pa.Table, device: torch.device) -> ModelInputs:
    if len(rows):
        ids, lengths = from_arrow(rows["input_ids"])
        b_starts, labels = rows["b_start"].to_numpy(), rows["next_sentence_label"].to_numpy()
    else:
        # ZeRO hangs unless all ranks run as many micro-batches. This filler has nothing to predict, and so no weight.
        ids, lengths, b_starts, labels = np.array([0]), np.array([1]), np.array([1]), np.array([NO_PAIR])
    positions, counts = from_arrow(rows["masked_positions"])
    masked = positions + np.repeat(offsets_of(lengths)[: len(rows)], counts)
    targets = (masked, from_arrow(rows["masked_ids"])[0], labels)
    firsts = rows["first_position"].to_numpy() if "first_position" in rows.column_names else 0
    batch = Batch.of(ids, lengths, b_starts, device, firsts)
    return ModelInputs(batch, *(to_device(x.astype(np.int64), device) for x in targets))


def read_batch(
    split: Split,
    rows: np.ndarray,
    ranks: Ranks,
    max_tokens: int,
    edit: Edit | None = None,
    lengths: np.ndarray | None = None,
) -> RankBatch:
    """`lengths` are those of `rows`, if they are known."""
    lengths = split.lengths(rows) if lengths is None else lengths
    cuts = split_batch(lengths, ranks.size, max_tokens)[ranks.rank]
    table = split.take(rows[cuts[0] : cuts[-1]])
    micro_batches = [table[start - cuts[0] : stop - cuts[0]] for start, stop in itertools.pairwise(cuts)]
    if edit:
        micro_batches = [
            edit(micro_batch, start + np.arange(len(micro_batch)))
            for micro_batch, start in zip(micro_batches, cuts, strict=False)
        ]
    masked = sum(len(from_arrow(micro_batch["masked_ids"])[0]) for micro_batch in micro_batches)
    pairs = sum(
        np.count_nonzero(micro_batch["next_sentence_label"].to_numpy() != NO_PAIR) for micro_batch in micro_batches
    )
    return RankBatch(micro_batches, [masked, int(pairs)], lengths)
