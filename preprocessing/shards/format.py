"""The shard format: Arrow IPC files, and a manifest that lists them with a checksum for every record batch."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.stores import Location
from bertforge.files.text import read_json
from bertforge.preprocessing.shards.remote import RemoteSplit
from bertforge.preprocessing.shards.split import ShardEntry, Split, damaged
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPLITS = ("train", "validation")
BATCH_ROWS = 1024
_BATCH_TOKENS = 1 << 20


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


def _names_in(folder: Location) -> list[str]:
    with suppress(NotADirectoryError):
        return stores.names_in(folder)
    return []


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
            raise damaged(path, f"the manifest is incomplete ({error})") from None
        self.tokenizer = load_tokenizer(ModelSource(str(stores.canonical(folder) / "tokenizer"), "tokenizer"))
        if self.tokenizer.fingerprint != fingerprint:
            raise damaged(folder / "tokenizer", "this is not the tokenizer that the shards were made with")
        kind = RemoteSplit if stores.is_remote(folder) else Split
        self.train, self.validation = (kind(folder, split, schema(self.tokenizer)) for split in entries)

    @property
    def remote_splits(self) -> list[RemoteSplit]:
        """[train, validation] in a store, and none on a disk."""
        return [split for split in (self.train, self.validation) if isinstance(split, RemoteSplit)]

    def warnings(self) -> Iterator[str]:
        if (sample := self.manifest["corpus"].get("sample")) and sample["bytes"] < sample["corpus_bytes"]:
            yield (
                f"{self.folder} holds only {100 * sample['bytes'] / sample['corpus_bytes']:.3g}% of its corpus. "
                "For all of it, run `bertforge preprocess` without sample_mb"
            )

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
