"""The shard format: Arrow IPC files, and a manifest that lists them with a checksum for every record batch."""

import hashlib
import json
import mmap
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.stores import Location
from bertforge.files.text import read_json
from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPLITS = ("train", "validation")
BATCH_ROWS = 1024
_BATCH_TOKENS = 1 << 20
_CACHED_BATCHES = 8
_BAD_CHECKSUM = "the shard does not match its checksum"


def batch_rows(seq_len: int, tokenizer: Tokenizer) -> int:
    """In a record batch, which every rank reads whole. BERT's tokenizers keep the size of their released shards."""
    return min(BATCH_ROWS, _BATCH_TOKENS // seq_len) if isinstance(tokenizer, WholeTextTokenizer) else BATCH_ROWS


def schema(tokenizer: Tokenizer) -> pa.Schema:
    ids = pa.list_(pa.from_numpy_dtype(tokenizer.dtype))
    return pa.schema(
        {
            "input_ids": ids,
            "word_starts": pa.list_(pa.bool_()),
            "b_start": pa.uint16(),
            "masked_positions": pa.list_(pa.uint16()),
            "masked_ids": ids,
            "next_sentence_label": pa.int8(),
            "doc_a": pa.uint64(),
            "doc_b": pa.uint64(),
        }
    )


@dataclass(frozen=True)
class ShardEntry:
    file: str
    rows: int
    tokens: int
    bytes: int
    sha256: str
    batches: list[list[int]]  # rows, byte offset, byte length, CRC-32


def write_shard(path: Location, row_schema: pa.Schema, batch_columns: Iterable[dict[str, Any]]) -> ShardEntry:
    sink = pa.BufferOutputStream()
    extents, tokens = [], 0
    with pa.ipc.new_file(sink, row_schema) as writer:
        for columns in batch_columns:
            batch = pa.RecordBatch.from_pydict(columns, schema=row_schema)
            writer.write_batch(batch)
            size = pa.ipc.get_record_batch_size(batch)
            extents.append((len(batch), sink.tell() - size, size))
            tokens += len(batch["input_ids"].values)
    content = sink.getvalue()
    stores.write_bytes(path, memoryview(content))
    batches = [[count, offset, size, zlib.crc32(content.slice(offset, size))] for count, offset, size in extents]
    name, rows = f"{path.parent.name}/{path.name}", sum(batch[0] for batch in batches)
    return ShardEntry(name, rows, tokens, len(content), hashlib.sha256(content).hexdigest(), batches)


def write_manifest(
    folder: Location,
    settings: dict[str, Any],
    tokenizer: Tokenizer,
    corpus: dict[str, Any],
    entries: dict[str, list[ShardEntry]],
) -> None:
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "tokenizer": {"fingerprint": tokenizer.fingerprint, "size": len(tokenizer)},
        "corpus": corpus,
    }
    if (rows := batch_rows(settings["seq_len"], tokenizer)) != BATCH_ROWS:
        manifest["batch_rows"] = rows
    for split in SPLITS:
        manifest[split] = {
            "rows": sum(entry.rows for entry in entries[split]),
            "tokens": sum(entry.tokens for entry in entries[split]),
            "shards": [asdict(entry) for entry in entries[split]],
        }
    # A line per section: indenting would give each of a large corpus's checksums several lines.
    sections = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in manifest.items())
    stores.write_bytes(folder / MANIFEST, f"{{\n{sections}\n}}\n".encode())


def _damaged(path: Location, cause: str) -> UserError:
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

    def check_files(self, whole: bool = False) -> None:
        """Finds missing and truncated shards, and reads the first rows; with `whole`, also reads every byte."""
        for entry in self.entries:
            path = self._folder / entry.file
            if not path.is_file():
                raise _damaged(path, "the manifest lists this shard, but it is missing")
            if path.stat().st_size != entry.bytes:
                raise _damaged(path, f"the shard has {path.stat().st_size:,} bytes, not {entry.bytes:,}")
            if entry is self.entries[0] and len(self):
                self._batch(0)
            if whole and hashlib.sha256(path.read_bytes()).hexdigest() != entry.sha256:
                raise _damaged(path, _BAD_CHECKSUM)

    def _read_batch(self, index: int) -> pa.RecordBatch:
        path, (offset, size, checksum) = self._batches[index]
        content = stores.read_range(path, offset, offset + size)
        if zlib.crc32(content) != checksum:
            raise _damaged(path, _BAD_CHECKSUM)
        return pa.ipc.read_record_batch(pa.py_buffer(content), self._schema)

    def _read_lengths(self, index: int) -> np.ndarray:
        """Touches only the batch's first pages, and so cannot check its checksum. The rank that takes the rows does."""
        path, (offset, size, _) = self._batches[index]
        with suppress(pa.ArrowException, OSError, EOFError, ValueError), path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.madvise(mmap.MADV_RANDOM)
            batch = pa.ipc.read_record_batch(pa.py_buffer(mapped)[offset : offset + size], self._schema)
            batch.validate()
            lengths = np.diff(batch["input_ids"].offsets.to_numpy())
            if len(lengths) == self._row_offsets[index + 1] - self._row_offsets[index] and lengths.min() > 0:
                return lengths
        return np.diff(self._batch(index)["input_ids"].offsets.to_numpy())  # which names the damage, if it is that

    def _locate(self, rows: np.ndarray) -> tuple[list[int], np.ndarray]:
        """The record batches that hold the rows, and the rows' places when those are put end to end."""
        holders = np.searchsorted(self._row_offsets, rows, side="right") - 1
        needed, which = np.unique(holders, return_inverse=True)
        first_rows = offsets_of(self._row_offsets[needed + 1] - self._row_offsets[needed])
        return needed.tolist(), first_rows[which] + rows - self._row_offsets[holders]

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """The rows' token counts. Reads a hundredth of their bytes, so a rank can afford it for a whole batch."""
        needed, places = self._locate(rows)
        return np.concatenate([self._lengths(index) for index in needed], dtype=np.int64)[places]

    def take(self, rows: np.ndarray) -> pa.Table:
        needed, places = self._locate(rows)
        return pa.Table.from_batches(map(self._batch, needed), self._schema).take(places)


def _names_in(folder: Location) -> list[str]:
    with suppress(NotADirectoryError):
        return stores.names_in(folder)
    return []


def _read_tokenizer(folder: Location) -> Tokenizer:
    if isinstance(folder, Path):
        return load_tokenizer(ModelSource(str(folder.absolute()), "tokenizer"))
    with tempfile.TemporaryDirectory() as copy:
        for name in _names_in(folder):
            Path(copy, name).write_bytes(stores.read_bytes(folder / name))
        return load_tokenizer(ModelSource(copy, "tokenizer"))


class ShardSet:
    """A finished output of `preprocess` at one length."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        path = folder / MANIFEST
        self.manifest = read_json(path)
        if self.manifest.get("format_version") != FORMAT_VERSION:
            version = self.manifest.get("format_version")
            raise UserError(f"{path}: shard format {version}, but this release reads 1. Upgrade Bertforge.")
        try:
            self.settings: dict[str, Any] = self.manifest["settings"]
            self.seq_len: int = self.settings["seq_len"]
            self.batch_rows: int = self.manifest.get("batch_rows", BATCH_ROWS)
            self.unigram_loss: float = self.manifest["corpus"]["unigram_loss"]
            fingerprint = self.manifest["tokenizer"]["fingerprint"]
            entries = [[ShardEntry(**entry) for entry in self.manifest[split]["shards"]] for split in SPLITS]
        except (KeyError, TypeError) as error:
            raise _damaged(path, f"the manifest is incomplete ({error})") from None
        self.tokenizer = _read_tokenizer(folder / "tokenizer")
        if self.tokenizer.fingerprint != fingerprint:
            raise _damaged(folder / "tokenizer", "this is not the tokenizer that the shards were made with")
        self.train, self.validation = (Split(folder, split, schema(self.tokenizer)) for split in entries)

    @cached_property
    def fingerprint(self) -> str:
        """Of the rows and their order, wherever the folder lies."""
        checksums = [entry.sha256 for entry in self.train.entries] + [self.tokenizer.fingerprint]
        return hashlib.sha256("".join(checksums).encode()).hexdigest()[:16]


def finished_folders(folder: Location) -> list[Location]:
    """The folder itself if it has a manifest, else its subfolders that do, by rising length."""
    if stores.exists(folder / MANIFEST):
        return [folder]
    lengths = sorted(filter(str.isdecimal, _names_in(folder)), key=int)
    return [folder / name for name in lengths if stores.exists(folder / name / MANIFEST)]


def open_shard_sets(data: str) -> list[ShardSet]:
    folder = stores.locate(data, "data")
    if not (folders := finished_folders(folder)):
        is_there = folder.exists() if isinstance(folder, Path) else _names_in(folder)
        cause = f"has no {MANIFEST}, so it holds no finished shards" if is_there else "does not exist"
        raise UserError(f"data={data} {cause}. Make it with: bertforge preprocess input=... tokenizer=... out={data}")
    return [ShardSet(path) for path in folders]
