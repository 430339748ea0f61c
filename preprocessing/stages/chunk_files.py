"""The files between `scatter` and `gather`. Each has the record batches of every bucket end to end, in order.

`gather` reads a range of each file for each bucket, and both grow in number with the corpus. So a large job merges its
files first, which needs few and long reads.
"""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from bertforge.files import stores
from bertforge.files.stores import Location

_REQUESTS_AT_ONCE = 16
_MERGED_AT_ONCE = 1 << 27  # bytes


def chunk_schema(dtype: np.dtype | type) -> pa.Schema:
    tokens = pa.list_(pa.from_numpy_dtype(dtype))
    return pa.schema(
        {"tokens": tokens, "a_length": pa.uint16(), "source": pa.uint16(), "document": pa.uint64(), "key": pa.uint64()}
    )


def _read_extents(files: Sequence[Location], extents: np.ndarray) -> list[bytes]:
    """`extents` is [files, 2]."""

    def read(path: Location, extent: list[int]) -> bytes:
        return stores.read_range(path, *extent) if extent[1] > extent[0] else b""

    if not stores.is_remote(files[0]):
        return list(map(read, files, extents.tolist()))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:  # a request's time is nearly all waiting
        return list(pool.map(read, files, extents.tolist()))


def read_chunks(files: Sequence[Location], extents: np.ndarray, schema: pa.Schema) -> pa.Table:
    """One bucket's."""
    readers = (pa.ipc.MessageReader.open_stream(content) for content in _read_extents(files, extents) if content)
    batches = [pa.ipc.read_record_batch(message, schema) for reader in readers for message in reader]
    return pa.Table.from_batches(batches, schema).combine_chunks()


def merge(files: Sequence[Location], offsets: np.ndarray, path: Location) -> np.ndarray:
    """`offsets` is [files, buckets + 1]. Returns the buckets' offsets in the one file at `path`."""
    merged = offsets.sum(axis=0)
    cuts = np.union1d(np.searchsorted(merged, np.arange(0, merged[-1], _MERGED_AT_ONCE)), len(merged) - 1)
    with stores.writing(path) as file:
        for first, last in itertools.pairwise(cuts.tolist()):
            contents = [memoryview(content) for content in _read_extents(files, offsets[:, [first, last]])]
            places = offsets[:, first : last + 1] - offsets[:, [first]]
            for starts, stops in itertools.pairwise(places.T.tolist()):
                for content, start, stop in zip(contents, starts, stops, strict=True):
                    file.write(content[start:stop])
    return merged
