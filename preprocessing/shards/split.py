"""Reading the rows of a split's shards, and checking them against the manifest."""

import hashlib
import math
import mmap
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.stores import Location
from bertforge.preprocessing.ragged import offsets_of

_CACHED_BATCHES = 8
BAD_CHECKSUM = "the shard does not match its checksum"

Result = TypeVar("Result")


@dataclass(frozen=True)
class ShardEntry:
    file: str
    rows: int
    tokens: int
    bytes: int
    sha256: str
    batches: list[list[int]]  # rows, byte offset, byte length, CRC-32


def damaged(path: Location, cause: str) -> UserError:
    return UserError(f"{path}: {cause}. Copy it again, or run `bertforge preprocess` into a new folder.")


class Split:
    """The rows of all a split's shards as one sequence.

    Rows are read a whole record batch at a time: through a memory map, a cluster file system would fetch them by pages.
    """

    def __init__(self, folder: Location, entries: list[ShardEntry], row_schema: pa.Schema) -> None:
        self.entries, self._folder, self._schema = entries, folder, row_schema
        self._batches = [
            (path, batch[1:]) for entry in entries for path in [folder / entry.file] for batch in entry.batches
        ]
        self._row_offsets = offsets_of(np.array([batch[0] for entry in entries for batch in entry.batches]))
        self._batch = lru_cache(_CACHED_BATCHES)(self._read_batch)  # small steps come back to the same ones
        self._lengths = lru_cache(_CACHED_BATCHES)(self._read_lengths)
        self.tokens = sum(entry.tokens for entry in entries)

    def __len__(self) -> int:
        return int(self._row_offsets[-1])

    def _file_sizes(self) -> dict[str, int]:
        """Of the shards that are there."""
        paths = {entry.file: self._folder / entry.file for entry in self.entries}
        return {name: stores.size_of(path) for name, path in paths.items() if stores.exists(path)}

    def check_files(self, whole: bool = False) -> None:
        """Finds missing and truncated shards, and reads the first rows; with `whole`, also reads every byte."""
        sizes = self._file_sizes()
        for entry in self.entries:
            path = self._folder / entry.file
            if entry.file not in sizes:
                raise damaged(path, "the manifest lists this shard, but it is missing")
            if sizes[entry.file] != entry.bytes:
                raise damaged(path, f"the shard has {sizes[entry.file]:,} bytes, not {entry.bytes:,}")
            if entry is self.entries[0] and len(self):
                self._batch(0)
            if whole and hashlib.sha256(stores.read_bytes(path)).hexdigest() != entry.sha256:
                raise damaged(path, BAD_CHECKSUM)

    def _read_bytes(self, index: int) -> bytes:
        path, (offset, size, checksum) = self._batches[index]
        content = stores.read_range(path, offset, offset + size)
        if zlib.crc32(content) != checksum:
            raise damaged(path, BAD_CHECKSUM)
        return content

    def _read_batch(self, index: int) -> pa.RecordBatch:
        return pa.ipc.read_record_batch(pa.py_buffer(self._read_bytes(index)), self._schema)

    def _checked_lengths(self, index: int) -> np.ndarray:
        return np.diff(self._batch(index)["input_ids"].offsets.to_numpy())

    def _read_lengths(self, index: int) -> np.ndarray:
        """On a disk it touches only the batch's first pages. The rank that takes the rows checks the checksum."""
        path, (offset, size, _) = self._batches[index]
        if not isinstance(path, Path):
            return self._checked_lengths(index)
        with suppress(pa.ArrowException, OSError, EOFError, ValueError), path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.madvise(mmap.MADV_RANDOM)
            batch = pa.ipc.read_record_batch(pa.py_buffer(mapped)[offset : offset + size], self._schema)
            batch.validate()
            lengths = np.diff(batch["input_ids"].offsets.to_numpy())
            if len(lengths) == self._row_offsets[index + 1] - self._row_offsets[index] and lengths.min() > 0:
                return lengths
        return self._checked_lengths(index)  # which names the damage, if it is that

    def _each(self, read: Callable[[int], Result], indexes: list[int]) -> Iterable[Result]:
        return map(read, indexes)

    def batches_of(self, rows: np.ndarray) -> list[int]:
        """The numbers of the record batches that hold the rows."""
        return self._locate(rows)[0]

    def bytes_of(self, batches: Iterable[int]) -> int:
        return sum(self._batches[index][1][1] for index in batches)

    def spread_sample(self, size: float) -> list[range]:
        """The rows of whole record batches, of about `size` bytes together, from evenly spaced places."""
        count = len(self._batches)
        taken = min(math.ceil(count * size / max(self.bytes_of(range(count)), 1)), count)
        chosen = (number * count // taken for number in range(taken))
        return [range(self._row_offsets[index], self._row_offsets[index + 1]) for index in chosen]

    def _locate(self, rows: np.ndarray) -> tuple[list[int], np.ndarray]:
        """The record batches that hold the rows, and the rows' places when those are put end to end."""
        holders = np.searchsorted(self._row_offsets, rows, side="right") - 1
        needed, which = np.unique(holders, return_inverse=True)
        first_rows = offsets_of(self._row_offsets[needed + 1] - self._row_offsets[needed])
        return needed.tolist(), first_rows[which] + rows - self._row_offsets[holders]

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """The rows' token counts. On a disk it reads a hundredth of their bytes, so a rank can afford a whole batch."""
        needed, places = self._locate(rows)
        return np.concatenate(list(self._each(self._lengths, needed)), dtype=np.int64)[places]

    def take(self, rows: np.ndarray) -> pa.Table:
        needed, places = self._locate(rows)
        return pa.Table.from_batches(self._each(self._batch, needed), self._schema).take(places)
