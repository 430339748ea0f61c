"""Drawing new masks for stored rows. They depend on the seed and the row's place in the run, and not on the rank."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bertforge.preprocessing.hashing import hash64
from bertforge.preprocessing.ragged import from_arrow, offsets_of, ranges
from bertforge.preprocessing.rows.masks import Masking, masked_columns
from bertforge.preprocessing.tokenizer.encoding import Tokenizer


@dataclass(frozen=True)
class MaskSchedule:
    """The rate moves in a straight line over a phase."""

    unit: str
    first_rate: float
    last_rate: float

    def at(self, progress: float) -> Masking:
        return Masking(self.unit, self.first_rate + progress * (self.last_rate - self.first_rate))


def with_fresh_masks(rows: pa.Table, row_seeds: np.ndarray, masking: Masking, tokenizer: Tokenizer) -> pa.Table:
    if not len(rows):
        return rows
    shown, lengths = from_arrow(rows["input_ids"])
    positions, counts = from_arrow(rows["masked_positions"])
    ids = shown.copy()
    ids[positions + np.repeat(offsets_of(lengths)[:-1], counts)] = from_arrow(rows["masked_ids"])[0]
    noise = hash64(np.repeat(row_seeds, lengths), ranges(np.zeros_like(lengths), lengths)).astype(np.uint32)
    columns = masked_columns(ids, from_arrow(rows["word_starts"])[0], lengths, noise, masking, tokenizer)
    return pa.table({name: columns.get(name, rows[name]) for name in rows.column_names})
