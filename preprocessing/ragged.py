"""Lists of different lengths, kept as one flat array plus lengths, and worked on without a Python loop."""

import itertools

import numpy as np
import pyarrow as pa

_PART = 1 << 15  # values at a time, so that their indexes stay in the processor's cache


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each list starts, and last where they end: [2, 3] -> [0, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Ranges end to end: starts [10, 4], lengths [2, 3] -> [10, 11, 4, 5, 6]."""
    offsets = offsets_of(lengths)
    indexes = np.repeat(starts - offsets[:-1], lengths)
    indexes += np.arange(offsets[-1])
    return indexes


def take_ranges(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """values[ranges(starts, lengths)], in parts."""
    offsets = offsets_of(lengths)
    taken = np.empty(offsets[-1], values.dtype)
    cuts = [*np.searchsorted(offsets, np.arange(0, offsets[-1], _PART)), len(lengths)]
    for first, last in itertools.pairwise(cuts):
        taken[offsets[first] : offsets[last]] = values.take(ranges(starts[first:last], lengths[first:last]))
    return taken


def look_up(table: np.ndarray, indexes: np.ndarray) -> np.ndarray:
    """table[indexes], in parts: NumPy first makes a copy of narrow indexes with eight bytes for each."""
    found = np.empty(len(indexes), table.dtype)
    for at in range(0, len(indexes), _PART):
        found[at : at + _PART] = table.take(indexes[at : at + _PART])
    return found


def take_short_lists(
    values: np.ndarray, lengths: np.ndarray, chosen: np.ndarray, marks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The chosen lists end to end, and their offsets[marks]. It is quickest if most lists have one value."""
    starts = offsets_of(lengths)[:-1]
    firsts, lengths = np.append(values, values.dtype.type(0))[starts], lengths.astype(np.int32)
    parts, size, places = [values[:0]], 0, np.zeros(len(marks), np.int64)
    for at in range(0, len(chosen), _PART):
        own = chosen[at : at + _PART].astype(np.intp)
        own_lengths = lengths.take(own)
        part, offsets = np.repeat(firsts.take(own), own_lengths), offsets_of(own_lengths)
        longer = np.flatnonzero(own_lengths > 1)
        more, targets = own_lengths[longer] - 1, offsets[longer] + 1
        indexes = ranges(targets, more)
        part[indexes] = values[indexes + np.repeat(starts[own[longer]] + 1 - targets, more)]
        inside = slice(*np.searchsorted(marks, [at, at + _PART], side="right"))
        places[inside] = size + offsets[marks[inside] - at]
        parts.append(part)
        size += len(part)
    return np.concatenate(parts), places


def insert_lists(values: np.ndarray, places: np.ndarray, more: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """np.insert(values, np.repeat(places, lengths), more) for sorted places, with no index for each value."""
    sizes = np.insert(np.diff(places, prepend=0, append=len(values)), np.arange(len(places)) + 1, lengths)
    is_more = np.repeat(np.arange(len(sizes)) % 2 == 1, sizes)
    joined = np.empty(len(is_more), values.dtype)
    joined[is_more], joined[~is_more] = more, values
    return joined


def to_arrow(values: np.ndarray, lengths: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), pa.array(values))


def from_arrow(lists: pa.ListArray | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """(values, lengths)"""
    if isinstance(lists, pa.ChunkedArray):
        lists = lists.combine_chunks()
    return lists.flatten().to_numpy(zero_copy_only=False), np.diff(lists.offsets.to_numpy()).astype(np.int64)
