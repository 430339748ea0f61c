"""Turning true pairs into labelled ones.

Drawing a random B to fill the row, as Google's script does, lets the two lengths give the label away. Here half the
rows swap their B for one of the same length from another document, so lengths say nothing and each token is used once.
"""

from dataclasses import dataclass

import numpy as np

from bertforge.preprocessing.ragged import offsets_of, take_ranges
from bertforge.preprocessing.tokenizer.template import Template

IS_NEXT, NOT_NEXT, NO_PAIR = 0, 1, -1


@dataclass(frozen=True)
class Segments:
    """One segment per row, as ranges on a flat token axis."""

    starts: np.ndarray
    lengths: np.ndarray
    documents: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Segments":
        return Segments(self.starts[rows], self.lengths[rows], self.documents[rows])

    def where(self, chosen: np.ndarray, other: "Segments") -> "Segments":
        return Segments(
            np.where(chosen, other.starts, self.starts),
            np.where(chosen, other.lengths, self.lengths),
            np.where(chosen, other.documents, self.documents),
        )


def join(tokens: np.ndarray, a: Segments, b: Segments, template: Template) -> tuple[np.ndarray, np.ndarray]:
    """Flat rows such as [CLS] A [SEP] B [SEP], and their lengths. A row with an empty B has nothing between."""
    is_pair = b.lengths > 0
    lengths = a.lengths + b.lengths + np.where(is_pair, template.size(paired=True), template.size(paired=False))
    offsets = offsets_of(lengths)
    rows, is_text = np.empty(offsets[-1], tokens.dtype), np.ones(offsets[-1], bool)
    a_ends, b_ends = offsets[:-1] + len(template.before) + a.lengths, offsets[1:] - len(template.after)
    for firsts, ids in ((offsets[:-1], template.before), (a_ends[is_pair], template.between), (b_ends, template.after)):
        places = firsts[:, None] + np.arange(len(ids))
        rows[places], is_text[places] = ids, False
    starts, sizes = np.stack([a.starts, b.starts], axis=1), np.stack([a.lengths, b.lengths], axis=1)
    rows[is_text] = take_ranges(tokens, starts.ravel(), sizes.ravel())
    return rows, lengths


def _donors(b: Segments, sources: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, the row whose B it gets."""
    rows = len(b.starts)
    donors = np.arange(rows)
    chosen = rng.permutation(rows)[: (rows + 1) // 4 * 2 or rows // 2]
    # Within a source, or a change of language or style would give the label away.
    chosen = chosen[np.lexsort((b.lengths[chosen], sources[chosen]))]
    documents = b.documents.data
    waiting: list[int] = []  # all from one document
    for row in chosen.data:
        if waiting and documents[waiting[-1]] != documents[row]:
            partner = waiting.pop()
            donors[row], donors[partner] = partner, row
        else:
            waiting.append(row)

    # If one document outweighs all others, its last rows find no partner. They copy a B, to keep the labels even.
    others = np.flatnonzero(b.documents != b.documents[waiting[0]]) if waiting else donors[:0]
    if len(others):
        others = others[np.argsort(b.lengths[others], kind="stable")]
        first, last = (np.searchsorted(b.lengths[others], b.lengths[waiting], side) for side in ("left", "right"))
        donors[waiting] = others[np.minimum(rng.integers(first, np.maximum(last, first + 1)), len(others) - 1)]
    return donors


def label_pairs(
    kind: str, a: Segments, b: Segments, sources: np.ndarray, room: int, rng: np.random.Generator
) -> tuple[Segments, Segments, np.ndarray]:
    """(A, B, label) for rows that come as true pairs of at most `room` tokens."""
    rows = len(a.starts)
    if kind == "none":
        return a, b, np.full(rows, NO_PAIR, np.int8)
    if kind == "sop":
        changed = rng.permutation(rows) < rows // 2
        a, b = a.where(changed, b), b.where(changed, a)
    else:
        donors = _donors(b, sources, rng)
        changed = donors != np.arange(rows)
        b = b.take(donors)
        b = Segments(b.starts, np.minimum(b.lengths, room - a.lengths), b.documents)
    return a, b, np.where(changed, NOT_NEXT, IS_NEXT).astype(np.int8)
