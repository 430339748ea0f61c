"""The shard format: Arrow IPC files, and a manifest that lists them with a checksum for every record batch."""

import hashlib
import json
import zlib
from collections import OrderedDict
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.outputs import write_text
from bertforge.files.text import read_json
from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPLITS = ("train", "validation")
BATCH_ROWS = 1024
_MOST_MAPPED_FILES = 128  # each holds a descriptor, of which a process may have 1,024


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


def write_shard(path: Path, rows: pa.RecordBatch) -> ShardEntry:
    sink = pa.BufferOutputStream()
    extents = []
    with pa.ipc.new_file(sink, rows.schema) as writer:
        for start in range(0, len(rows), BATCH_ROWS):
            # Taking copies the rows; a slice would be written with bytes of its neighbours as padding.
            batch = rows.take(np.arange(start, min(start + BATCH_ROWS, len(rows))))
            writer.write_batch(batch)
            size = pa.ipc.get_record_batch_size(batch)
            extents.append((len(batch), sink.tell() - size, size))
    content = sink.getvalue()
    path.write_bytes(content)
    batches = [[count, offset, size, zlib.crc32(content.slice(offset, size))] for count, offset, size in extents]
    tokens = len(rows["input_ids"].flatten())
    name = f"{path.parent.name}/{path.name}"
    return ShardEntry(name, len(rows), tokens, len(content), hashlib.sha256(content).hexdigest(), batches)


def write_manifest(
    folder: Path,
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
    for split in SPLITS:
        manifest[split] = {
            "rows": sum(entry.rows for entry in entries[split]),
            "tokens": sum(entry.tokens for entry in entries[split]),
            "shards": [asdict(entry) for entry in entries[split]],
        }
    # A line per section: indenting would give each of a large corpus's checksums several lines.
    sections = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in manifest.items())
    write_text(folder / MANIFEST, f"{{\n{sections}\n}}\n")


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path}: {cause}. Copy it again, or run `bertforge preprocess` into a new folder.")


class Split:
    """The rows of all a split's shards as one sequence, memory-mapped."""

    def __init__(self, folder: Path, entries: list[ShardEntry], row_schema: pa.Schema) -> None:
        self.entries, self._folder, self._schema = entries, folder, row_schema
        self._batches = [(entry.file, batch[1:]) for entry in entries for batch in entry.batches]
        self._row_offsets = offsets_of(np.array([batch[0] for entry in entries for batch in entry.batches]))
        self._verified = np.zeros(len(self._batches), bool)
        self._maps: OrderedDict[str, pa.Buffer] = OrderedDict()
        self.tokens = sum(entry.tokens for entry in entries)

    def __len__(self) -> int:
        return int(self._row_offsets[-1])

    def check_files(self, whole: bool = False) -> None:
        """Finds missing and truncated shards; with `whole`, also reads every byte."""
        for entry in self.entries:
            path = self._folder / entry.file
            if not path.is_file():
                raise _damaged(path, "the manifest lists this shard, but it is missing")
            if path.stat().st_size != entry.bytes:
                raise _damaged(path, f"the shard has {path.stat().st_size:,} bytes, not {entry.bytes:,}")
            if whole and hashlib.sha256(self._mapped(entry.file)).hexdigest() != entry.sha256:
                raise _damaged(path, "the shard does not match its checksum")

    def _mapped(self, file: str) -> pa.Buffer:
        if file not in self._maps:
            if len(self._maps) == _MOST_MAPPED_FILES:
                self._maps.popitem(last=False)
            with pa.memory_map(str(self._folder / file)) as mapped:
                self._maps[file] = mapped.read_buffer()
        return self._maps[file]

    def _batch(self, index: int, verify: bool) -> pa.RecordBatch:
        file, (offset, size, checksum) = self._batches[index]
        try:
            content = self._mapped(file).slice(offset, size)
            if verify and not self._verified[index]:
                if zlib.crc32(content) != checksum:
                    raise _damaged(self._folder / file, "the shard does not match its checksum")
                self._verified[index] = True
            batch = pa.ipc.read_record_batch(content, self._schema)
            batch.validate()
        except (pa.ArrowException, OSError, EOFError, IndexError) as error:
            raise _damaged(self._folder / file, f"the shard cannot be read ({error})") from None
        return batch

    def _holding(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._row_offsets, rows, side="right") - 1

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """The rows' token counts. Reads a hundredth of their bytes, so a rank can afford it for a whole batch."""
        holders = self._holding(rows)
        lengths = np.empty(len(rows), np.int64)
        for index in np.unique(holders):
            found = np.diff(self._batch(index, verify=False)["input_ids"].offsets.to_numpy())
            if len(found) != self._row_offsets[index + 1] - self._row_offsets[index] or found.min() < 1:
                self._batch(index, verify=True)  # it is damaged, and this says so
            own = holders == index
            lengths[own] = found[rows[own] - self._row_offsets[index]]
        return lengths

    def take(self, rows: np.ndarray) -> pa.Table:
        """The given rows. Each record batch is checked against its checksum when it is first read."""
        holders = self._holding(rows)
        needed, which = np.unique(holders, return_inverse=True)
        batches = [self._batch(index, verify=True) for index in needed]
        first_rows = offsets_of(np.array([len(batch) for batch in batches]))
        return pa.Table.from_batches(batches, self._schema).take(first_rows[which] + rows - self._row_offsets[holders])


class ShardSet:
    """A finished output of `preprocess` at one length."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST
        self.manifest = read_json(path)
        if self.manifest.get("format_version") != FORMAT_VERSION:
            version = self.manifest.get("format_version")
            raise UserError(f"{path}: shard format {version}, but this release reads 1. Upgrade Bertforge.")
        try:
            self.settings: dict[str, Any] = self.manifest["settings"]
            self.seq_len: int = self.settings["seq_len"]
            fingerprint = self.manifest["tokenizer"]["fingerprint"]
            entries = [[ShardEntry(**entry) for entry in self.manifest[split]["shards"]] for split in SPLITS]
        except (KeyError, TypeError) as error:
            raise _damaged(path, f"the manifest is incomplete ({error})") from None
        self.tokenizer = load_tokenizer(ModelSource(str((folder / "tokenizer").absolute()), "tokenizer"))
        if self.tokenizer.fingerprint != fingerprint:
            raise _damaged(folder / "tokenizer", "this is not the tokenizer that the shards were made with")
        self.train, self.validation = (Split(folder, split, schema(self.tokenizer)) for split in entries)

    @cached_property
    def fingerprint(self) -> str:
        """Of the rows and their order, wherever the folder lies."""
        checksums = [entry.sha256 for entry in self.train.entries] + [self.tokenizer.fingerprint]
        return hashlib.sha256("".join(checksums).encode()).hexdigest()[:16]


def finished_folders(folder: Path) -> list[Path]:
    """The folder itself if it has a manifest, else its subfolders that do, by rising length."""
    if (folder / MANIFEST).is_file():
        return [folder]
    found = [path.parent for path in folder.glob(f"*/{MANIFEST}") if path.parent.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


def open_shard_sets(data: str) -> list[ShardSet]:
    folder = Path(data).expanduser()
    if not (folders := finished_folders(folder)):
        cause = f"has no {MANIFEST}, so it holds no finished shards" if folder.exists() else "does not exist"
        raise UserError(f"data={data} {cause}. Make it with: bertforge preprocess input=... tokenizer=... out={data}")
    return [ShardSet(path) for path in folders]
