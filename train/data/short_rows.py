"""Short rows first: a model that sees only its neighbours learns early that order matters.

A batch keeps its tokens and masks. Its rows are only cut into shorter ones, whose tokens keep their positions.
"""

import numpy as np
import pyarrow as pa

from bertforge.preprocessing.ragged import from_arrow, offsets_of, ranges, to_arrow
from bertforge.preprocessing.rows.pairs import NO_PAIR
from bertforge.train.settings import ShortRowSettings


def longest_row(settings: ShortRowSettings, progress: float, seq_len: int) -> int:
    """It holds, and then grows by the same factor at every step."""
    if settings.first is None or progress >= settings.until:
        return seq_len
    grown = max(progress - settings.hold, 0) / max(settings.until - settings.hold, 1e-9)
    return min(round(settings.first * (seq_len / settings.first) ** grown), seq_len)


def cut_rows(rows: pa.Table, longest: int) -> pa.Table:
    """A pair that is cut has no label, as its [CLS] no longer sees both texts."""
    ids, lengths = from_arrow(rows["input_ids"])
    if lengths.max(initial=0) <= longest:
        return rows
    counts = -(-lengths // longest)
    owners, starts = np.repeat(np.arange(len(rows)), counts), ranges(np.zeros_like(counts), counts) * longest
    new_lengths = np.minimum(lengths[owners] - starts, longest)
    positions, masked_counts = from_arrow(rows["masked_positions"])
    holders = np.repeat(offsets_of(counts)[:-1], masked_counts) + positions // longest
    new_counts = np.bincount(holders, minlength=len(owners))
    columns = {
        "input_ids": to_arrow(ids, new_lengths),
        "first_position": starts,
        "b_start": np.clip(rows["b_start"].to_numpy()[owners] - starts, 0, new_lengths),
        "masked_positions": to_arrow(positions % longest, new_counts),
        "masked_ids": to_arrow(from_arrow(rows["masked_ids"])[0], new_counts),
        "next_sentence_label": np.where(counts == 1, rows["next_sentence_label"].to_numpy(), NO_PAIR)[owners],
        "seed": rows["seed"].to_numpy()[owners],
    }
    return pa.table(columns)
