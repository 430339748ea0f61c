"""The first stage of `dedup=near`: each document's sketch, and its bands dealt into buckets by their keys."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bertforge.files import stores
from bertforge.files.stores import Location
from bertforge.preprocessing import ragged
from bertforge.preprocessing.corpus.counts import TokenBlock
from bertforge.preprocessing.corpus.token_files import read_block
from bertforge.preprocessing.dedup_settings import NearSettings, band_rows
from bertforge.preprocessing.duplicates import minhash
from bertforge.preprocessing.duplicates.shingles import hash_shingles

# A band carries its document's digest, so that candidates are compared where they meet, with no further reading.
BAND = np.dtype([("key", np.uint64), ("document", np.uint32), ("digest", np.uint64, minhash.DIGEST_WORDS)])
BUCKET_BANDS = 1 << 21
_MOST_ITEM_BANDS = 1 << 22
_FEWEST_ITEM_TOKENS, _MOST_ITEM_TOKENS = 1 << 18, 1 << 29
_GROUP_TOKENS = 1 << 15  # so that the arrays stay in the processor's cache
_LONGEST_WHOLE = 1 << 16  # tokens. A longer document is hashed in parts, and loses the few shingles between them.
_BANDS_AT_ONCE = 1 << 18
_LONGEST_GAP = 1 << 15  # documents whose sketches cost as much to read as a new request
_ENTRY = np.dtype([("length", np.int64), ("hash", np.uint64)])
_TABLE = "documents"


@dataclass(frozen=True)
class SketchItem:
    """Documents that follow each other, and the blocks that hold them."""

    start: int
    stop: int
    blocks: list[tuple[Location, int, int]]  # the file, the batch, and how many of its documents are the item's
    tokens_before: int  # in the first block


class Sketched(NamedTuple):
    start: int
    stop: int
    bucket_ends: np.ndarray  # in bands


def bands_path(folder: Location, start: int) -> Location:
    return folder / f"bands-{start}"


def _sketches_path(folder: Location, start: int) -> Location:
    return folder / f"sketches-{start}"


def read_sketches(folder: Location, part: Sketched, start: int, stop: int) -> np.ndarray:
    """Of the documents from `start` to `stop`, which lie in `part`."""
    extent = (int(document - part.start) * minhash.SKETCH_BINS for document in (start, stop))
    content = stores.read_range(_sketches_path(folder, part.start), *extent)
    return np.frombuffer(content, np.uint8).reshape(-1, minhash.SKETCH_BINS)


def gather_sketches(folder: Location, parts: list[Sketched], documents: np.ndarray) -> Iterator[np.ndarray]:
    """Of `documents`, which are in order, with one read for those that lie close together."""
    cuts = np.searchsorted(documents, [part.stop for part in parts[:-1]])
    for part, in_part in zip(parts, np.split(documents, cuts), strict=True):
        for own in filter(len, np.split(in_part, np.flatnonzero(np.diff(in_part) > _LONGEST_GAP) + 1)):
            yield read_sketches(folder, part, own[0], own[-1] + 1)[own - own[0]]


def bucket_count(documents: int, near: NearSettings) -> int:
    return math.ceil(documents * near.bands / BUCKET_BANDS)


def plan_sketches(
    blocks: list[TokenBlock], near: NearSettings, workers: int, folder: Location
) -> list[tuple[int, SketchItem]]:
    """(bytes, item), as few as memory and an even load allow: every bucket reads from every item's file."""
    blocks = [block for block in blocks if len(block.lengths)]
    stores.make_folder(folder)
    with stores.writing(folder / _TABLE) as file:
        for block in blocks:
            file.write(np.rec.fromarrays([block.lengths, block.hashes], _ENTRY).tobytes())
    firsts = ragged.offsets_of(np.array([len(block.lengths) for block in blocks]))
    tokens = np.zeros(firsts[-1] + 1, np.int64)  # before each document
    np.concatenate([block.lengths for block in blocks], out=tokens[1:])
    np.cumsum(tokens, out=tokens)

    most_documents = max(_MOST_ITEM_BANDS // max(near.bands, 8), 1)
    count = workers * math.ceil(max(tokens[-1] / _MOST_ITEM_TOKENS, 1.2 * firsts[-1] / most_documents) / workers)
    count = min(count, math.ceil(tokens[-1] / _FEWEST_ITEM_TOKENS))
    even_cuts = np.unique(np.searchsorted(tokens, np.linspace(0, tokens[-1], count + 1).astype(np.int64))).tolist()
    cuts = [cut for start, stop in itertools.pairwise(even_cuts) for cut in range(start, stop, most_documents)]
    items = []
    for start, stop in itertools.pairwise([*cuts, int(firsts[-1])]):
        first, last = np.searchsorted(firsts, [start, stop - 1], side="right") - 1
        counts = np.diff(firsts[first : last + 2].clip(start, stop)).tolist()
        held = [(block.path, block.batch, own) for block, own in zip(blocks[first : last + 1], counts, strict=True)]
        item = SketchItem(start, stop, held, int(tokens[start] - tokens[firsts[first]]))
        items.append((2 * int(tokens[stop] - tokens[start]), item))
    return items


def _signatures(
    tokens: np.ndarray, entries: np.ndarray, spellings: pa.Array, near: NearSettings
) -> Iterator[np.ndarray]:
    """Of the documents that `tokens` begins with, a few at a time."""
    bins = max(near.bands * band_rows(near), minhash.SKETCH_BINS)

    def of_group(marked: np.ndarray, lengths: np.ndarray, salts: np.ndarray) -> np.ndarray:
        return minhash.signatures_of(*hash_shingles(marked >> 1, lengths, salts, spellings, near), bins)

    lengths, salts = entries["length"], entries["hash"]
    bounds, work = ragged.offsets_of(lengths), ragged.offsets_of(lengths + bins)
    long = np.flatnonzero(lengths > _LONGEST_WHOLE)
    even_cuts = np.searchsorted(work, np.arange(0, work[-1], _GROUP_TOKENS))
    for first, last in itertools.pairwise(np.unique(np.concatenate([even_cuts, long, long + 1, [len(lengths)]]))):
        own = tokens[bounds[first] : bounds[last]]
        if lengths[first] <= _LONGEST_WHOLE:
            yield of_group(own, lengths[first:last], salts[first:last])
        else:
            parts = enumerate(np.split(own, range(_LONGEST_WHOLE, len(own), _LONGEST_WHOLE)))
            yield np.min([of_group(part, np.array([len(part)]), salts[first:last] + n) for n, part in parts], axis=0)


def _write_bands(
    path: Location, keys: np.ndarray, documents: np.ndarray, digests: np.ndarray, buckets: int
) -> np.ndarray:
    """By bucket, and within that by document. `keys` is [documents, bands]. Returns where each bucket ends."""
    bucket_of = (keys.ravel() % np.uint64(buckets)).astype(np.min_scalar_type(buckets))
    order = np.argsort(bucket_of, kind="stable")
    with stores.writing(path) as file:
        for start in range(0, len(order), _BANDS_AT_ONCE):
            chosen = order[start : start + _BANDS_AT_ONCE]
            bands, rows = np.empty(len(chosen), BAND), chosen // keys.shape[1]
            bands["key"], bands["document"], bands["digest"] = keys.ravel()[chosen], documents[rows], digests[rows]
            file.write(bands.tobytes())
    return np.cumsum(np.bincount(bucket_of, minlength=buckets), dtype=np.uint32)


def sketch(item: SketchItem, spellings: pa.Array, near: NearSettings, buckets: int, folder: Location) -> Sketched:
    table = stores.read_range(folder / _TABLE, item.start * _ENTRY.itemsize, item.stop * _ENTRY.itemsize)
    entries, rows = np.frombuffer(table, _ENTRY), band_rows(near)
    keys = np.empty((len(entries), near.bands), np.uint64)
    sketches = np.empty((len(entries), minhash.SKETCH_BINS), np.uint8)
    done, skipped = 0, item.tokens_before
    for path, batch, count in item.blocks:
        tokens, skipped = read_block(path, batch)[0][skipped:], 0
        for signatures in _signatures(tokens, entries[done : done + count], spellings, near):
            own = slice(done, done + len(signatures))
            keys[own], sketches[own] = minhash.band_keys(signatures, near.bands, rows), minhash.sketches_of(signatures)
            done = own.stop
    stores.write_bytes(_sketches_path(folder, item.start), sketches.tobytes())

    worded = np.flatnonzero(sketches.any(axis=1))
    keys, digests = keys[worded], minhash.digests_of(sketches)[worded]
    ends = _write_bands(bands_path(folder, item.start), keys, item.start + worded, digests, buckets)
    return Sketched(item.start, item.stop, ends)
