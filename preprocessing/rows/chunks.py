"""Cutting documents into chunks that fit a row, and each chunk into a true pair.

A chunk holds whole sentences where it can. Nothing is truncated: a sentence that is too long goes on in the next chunk.
"""

from dataclasses import dataclass

import numpy as np

from bertforge.preprocessing.hashing import below, hash64, uniform

_IS_SHORT, _SHORT_LENGTH, _SPLIT = range(3)  # what a random number is drawn for


@dataclass(frozen=True)
class Documents:
    """Positions on one flat token axis. Both kinds of bounds are sorted, and include every document's two ends."""

    ids: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    sentence_bounds: np.ndarray
    word_bounds: np.ndarray

    def take(self, chosen: np.ndarray) -> "Documents":
        return Documents(
            self.ids[chosen], self.starts[chosen], self.stops[chosen], self.sentence_bounds, self.word_bounds
        )


@dataclass(frozen=True)
class Chunks:
    documents: np.ndarray  # indexes of the documents that were cut
    starts: np.ndarray
    lengths: np.ndarray
    a_lengths: np.ndarray
    keys: np.ndarray  # random, and unique in practice: they shuffle the chunks


def _last_up_to(bounds: np.ndarray, limit: np.ndarray) -> np.ndarray:
    return bounds[np.searchsorted(bounds, limit, side="right") - 1]


def _chunk_stops(text: Documents, start: np.ndarray, target: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The first sentence end from `target` on; failing that, the last sentence, word or token within `limit`."""
    reaches_target = text.sentence_bounds[np.searchsorted(text.sentence_bounds, np.minimum(target, limit))]
    stop = np.minimum(reaches_target, _last_up_to(text.sentence_bounds, limit))
    # One token cannot be a pair, so it takes the start of the next sentence along.
    too_short = stop <= start + 1
    stop[too_short] = _last_up_to(text.word_bounds, limit[too_short])
    return np.where(stop > start + 1, stop, limit)


def _split_points(text: Documents, starts: np.ndarray, stops: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """A random sentence end inside each chunk; in a chunk of one sentence, a random word end."""
    points, left = starts + (stops - starts) // 2, np.argsort(starts)  # searching in order is far kinder to the cache
    for bounds in (text.sentence_bounds, text.word_bounds):
        first = np.searchsorted(bounds, starts[left], side="right")
        inside = np.searchsorted(bounds, stops[left]) - first
        points[left] = np.where(inside > 0, bounds[first + below(inside, keys[left], _SPLIT)], points[left])
        left = left[inside <= 0]
    return points


def cut_chunks(text: Documents, room: int, paired: bool, short_share: float, seeds: np.ndarray) -> Chunks:
    """Chunks of at most `room` tokens. All documents advance together, one chunk each per round."""
    rounds = [(np.zeros(0, np.int64),) * 3 + (np.zeros(0, np.uint64),)]
    document, start = np.arange(len(text.ids)), text.starts
    while len(document):
        key = hash64(seeds[document], text.ids[document], start - text.starts[document])
        target = np.where(uniform(key, _IS_SHORT) < short_share, 2 + below(room - 1, key, _SHORT_LENGTH), room)
        stop = _chunk_stops(text, start, start + target, np.minimum(start + room, text.stops[document]))
        rounds.append((document, start, stop, key))
        unfinished = stop < text.stops[document]
        document, start = document[unfinished], stop[unfinished]

    documents, starts, stops, keys = (np.concatenate(column) for column in zip(*rounds, strict=True))
    if not paired:
        return Chunks(documents, starts, stops - starts, stops - starts, keys)
    documents, starts, stops, keys = (column[stops - starts > 1] for column in (documents, starts, stops, keys))
    return Chunks(documents, starts, stops - starts, _split_points(text, starts, stops, keys) - starts, keys)
