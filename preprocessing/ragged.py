"""Lists of different lengths, kept as one flat array plus lengths, and worked on without a Python loop."""

import itertools

import numpy as np
import pyarrow as pa


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each list starts, and last where they end: [2, 3] -> [0, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Ranges end to end: starts [10, 4], lengths [2, 3] -> [10, 11, 4, 5, 6]."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def take_ranges(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """values[ranges(starts, lengths)], in parts whose indexes stay in the processor's cache."""
    offsets = offsets_of(lengths)
    taken = np.empty(offsets[-1], values.dtype)
    cuts = [*np.searchsorted(offsets, np.arange(0, offsets[-1], 1 << 16)), len(lengths)]
    for first, last in itertools.pairwise(cuts):
        taken[offsets[first] : offsets[last]] = values[ranges(starts[first:last], lengths[first:last])]
    return taken


def to_arrow(values: np.ndarray, lengths: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), pa.array(values))


def from_arrow(lists: pa.ListArray | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """(values, lengths)"""
    if isinstance(lists, pa.ChunkedArray):
        lists = lists.combine_chunks()
    return lists.flatten().to_numpy(zero_copy_only=False), np.diff(lists.offsets.to_numpy()).astype(np.int64)
