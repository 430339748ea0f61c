"""The second stage of `preprocess`: cutting documents into chunks, and dealing those to buckets at random.

With `gather`, it shuffles the whole corpus through files, in flat memory.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bertforge.files import stores
from bertforge.files.processes import process_name
from bertforge.files.stores import Location
from bertforge.preprocessing import ragged
from bertforge.preprocessing.corpus.counts import TokenBlock
from bertforge.preprocessing.corpus.splits import TRAIN, VALIDATION, DocumentTable
from bertforge.preprocessing.corpus.token_files import read_block
from bertforge.preprocessing.hashing import hash64, uniform
from bertforge.preprocessing.rows.chunks import Chunks, Documents, cut_chunks
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.stages.chunk_files import chunk_schema, merge
from bertforge.preprocessing.tokenizer.template import Template

BUCKET_TOKENS = 1 << 24
_MOST_ITEM_TOKENS, _FEWEST_ITEM_TOKENS = 1 << 24, 1 << 18
_DOCUMENT_TOKENS = 16  # that take as much memory as a document itself does
# Beyond the first number of files, an item merges those of several ranges: as many as make the second with one pass.
_MOST_UNMERGED, _MOST_MERGED = 256, 32
_TABLE = "documents"
_ENTRY = np.dtype([("id", np.uint64), ("length", np.int64), ("source", np.uint16), ("split", np.int8)])


@dataclass(frozen=True)
class Pass:
    """One pass over one split at one length. Its buckets are numbered from `first_bucket` across the whole job."""

    seq_len: int
    room: int  # tokens of text in a row
    split: int
    number: int
    seed: int
    first_bucket: int
    buckets: int


@dataclass(frozen=True)
class DocumentRange:
    """Documents that follow each other, and the blocks that hold them."""

    documents: slice
    blocks: list[tuple[Location, int]]
    tokens_before: int  # in the first block


def plan_passes(table: DocumentTable, settings: PreprocessSettings, template: Template) -> list[Pass]:
    passes: list[Pass] = []
    for seq_len in settings.seq_len:
        room = seq_len - template.size(paired=settings.pairs != "none")
        for split, repeats in ((TRAIN, settings.dupe_factor), (VALIDATION, 1)):
            buckets = math.ceil(table.tokens(split) / BUCKET_TOKENS)
            for number in range(repeats if buckets else 0):
                first_bucket = passes[-1].first_bucket + passes[-1].buckets if passes else 0
                seed = int(hash64(settings.seed, seq_len, split, number)[0])
                passes.append(Pass(seq_len, room, split, number, seed, first_bucket, buckets))
    return passes


def plan_ranges(
    blocks: list[TokenBlock],
    table: DocumentTable,
    repeats: np.ndarray,
    workers: int,
    scratch: Location,
    passes: Sequence[Pass] = (),
) -> Iterator[tuple[int, list[DocumentRange]]]:
    """(bytes, ranges) for items of about equal work. Leaves the table in `scratch` for the workers."""
    entries = np.rec.fromarrays([table.ids, table.lengths, table.sources, table.splits], _ENTRY)
    stores.write_bytes(scratch / _TABLE, entries.view(np.uint8).data)
    work = ragged.offsets_of((table.lengths + _DOCUMENT_TOKENS) * np.ceil(repeats)[table.sources].astype(np.int64))
    count = workers * math.ceil(work[-1] / _MOST_ITEM_TOKENS / workers)
    count = min(count, math.ceil(work[-1] / _FEWEST_ITEM_TOKENS))
    firsts = ragged.offsets_of(np.array([len(block.lengths) for block in blocks]))
    ranges = []
    for start, stop in itertools.pairwise(np.unique(np.searchsorted(work, np.linspace(0, work[-1], count + 1)))):
        first, last = np.searchsorted(firsts, [start, stop - 1], side="right") - 1
        held = [(block.path, block.batch) for block in blocks[first : last + 1]]
        ranges.append(DocumentRange(slice(start, stop), held, int(table.lengths[firsts[first] : start].sum())))

    most_merged = max(_MOST_MERGED // max(sum(one.split == TRAIN for one in passes), 1), 1)
    items = workers * math.ceil(max(_MOST_UNMERGED, len(ranges) / most_merged) / workers)
    for first, last in itertools.pairwise(np.unique(np.arange(items + 1) * len(ranges) // items)):
        yield 2 * int(work[ranges[last - 1].documents.stop] - work[ranges[first].documents.start]), ranges[first:last]


def _pass_chunks(text: Documents, repeats: np.ndarray, one: Pass, settings: PreprocessSettings) -> Chunks:
    """`repeats` is by document: how often it is in a pass, which need not be a whole number."""
    copies = np.repeat(np.arange(len(repeats)), np.ceil(repeats).astype(np.int64))
    copy_numbers = np.arange(len(copies)) - np.searchsorted(copies, copies)
    seeds = hash64(one.seed, copy_numbers)
    chunks = cut_chunks(text.take(copies), one.room, settings.pairs != "none", settings.short_rows, seeds)
    documents = copies[chunks.documents]
    # A row's worth of text keeps its phase from pass to pass, so what one pass leaves out is in the next.
    phase = uniform(settings.seed, text.ids[documents], (chunks.starts - text.starts[documents]) // one.room)
    due = np.floor(phase + (one.number + 1) * repeats[documents]) - np.floor(phase + one.number * repeats[documents])
    kept = copy_numbers[chunks.documents] < due
    return Chunks(documents[kept], chunks.starts[kept], chunks.lengths[kept], chunks.a_lengths[kept], chunks.keys[kept])


def _read_tokens(work_range: DocumentRange, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The range's own tokens, and its sentences' bounds among them."""
    tokens, sentence_lengths = map(np.concatenate, zip(*itertools.starmap(read_block, work_range.blocks), strict=True))
    bounds = ragged.offsets_of(sentence_lengths) - work_range.tokens_before
    return tokens[work_range.tokens_before :][:count], bounds[(bounds >= 0) & (bounds <= count)]


def _scatter_range(
    work_range: DocumentRange,
    path: Location,
    passes: list[Pass],
    repeats: np.ndarray,
    settings: PreprocessSettings,
    scratch: Location,
) -> np.ndarray:
    extent = work_range.documents.start * _ENTRY.itemsize, work_range.documents.stop * _ENTRY.itemsize
    table = np.frombuffer(stores.read_range(scratch / _TABLE, *map(int, extent)), _ENTRY)
    ids, lengths, sources, splits = (np.array(table[name]) for name in _ENTRY.names or ())
    bounds = ragged.offsets_of(lengths)
    tokens, sentence_bounds = _read_tokens(work_range, bounds[-1])
    is_word_bound = np.append(tokens & 1 == 0, True)
    is_word_bound[sentence_bounds] = True
    everything = Documents(ids, bounds[:-1], bounds[1:], sentence_bounds, np.flatnonzero(is_word_bound))

    schema, offsets = chunk_schema(tokens.dtype), [0]
    with stores.writing(path) as file:
        for one in passes:
            own = np.flatnonzero(splits == one.split)
            own_repeats = repeats[sources[own]] if one.split == TRAIN else np.ones(len(own))
            chunks = _pass_chunks(everything.take(own), own_repeats, one, settings)
            bucket_of = (chunks.keys % np.uint64(one.buckets)).astype(np.int64)
            order = np.argsort(bucket_of, kind="stable")
            documents, sizes = own[chunks.documents[order]], chunks.lengths[order]
            lists = ragged.to_arrow(ragged.take_ranges(tokens, chunks.starts[order], sizes), sizes)
            columns = [lists, chunks.a_lengths[order], sources[documents], ids[documents], chunks.keys[order]]
            batch = pa.record_batch(columns, schema=schema)
            for start, stop in itertools.pairwise(np.searchsorted(bucket_of[order], np.arange(one.buckets + 1))):
                size = file.write(memoryview(batch[start:stop].serialize())) if stop > start else 0
                offsets.append(offsets[-1] + size)
    return np.array(offsets)


def scatter(
    ranges: list[DocumentRange],
    passes: list[Pass],
    repeats: np.ndarray,
    settings: PreprocessSettings,
    scratch: Location,
) -> tuple[Location, np.ndarray]:
    """Writes a chunk file. Returns it, and the offsets at which the buckets lie in it."""
    path = scratch / f"chunks-{ranges[0].documents.start}"
    if len(ranges) == 1:
        return path, _scatter_range(ranges[0], path, passes, repeats, settings, scratch)
    # Named for this attempt, as another at the same item may be running, and will remove its own.
    parts = {scratch / f"{path.name}-{number}-{process_name()}": one for number, one in enumerate(ranges)}
    offsets = [_scatter_range(one, part, passes, repeats, settings, scratch) for part, one in parts.items()]
    merged = merge(list(parts), np.stack(offsets), path)
    stores.remove(*parts)
    return path, merged
