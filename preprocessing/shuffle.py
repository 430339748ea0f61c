"""The last two stages of `preprocess`: a shuffle of the whole corpus through files, in flat memory.

`scatter` cuts a block of documents into chunks and deals them to buckets at random. `gather` collects one bucket from
every block, pairs and masks it, and writes it as a shard.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from bertforge.preprocessing import masks, ragged, shards
from bertforge.preprocessing.chunks import Documents, cut_chunks
from bertforge.preprocessing.draws import draw
from bertforge.preprocessing.pairs import Segments, label_pairs
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.splits import TRAIN, VALIDATION, DocumentTable
from bertforge.preprocessing.tokenizer import Tokenizer
from bertforge.preprocessing.tokenizing import TokenBlock

BUCKET_TOKENS = 1 << 23


@dataclass(frozen=True)
class Pass:
    """One pass over one split at one length. Its buckets are numbered from `first_bucket` across the whole job."""

    seq_len: int
    fate: int
    number: int
    first_bucket: int
    buckets: int

    def seed(self, job_seed: int) -> int:
        return int(draw(job_seed, self.seq_len, self.fate, self.number)[0])


def plan_passes(table: DocumentTable, settings: PreprocessSettings) -> list[Pass]:
    passes: list[Pass] = []
    for seq_len in settings.seq_len:
        for fate, repeats in ((TRAIN, settings.dupe_factor), (VALIDATION, 1)):
            buckets = math.ceil(table.tokens(fate) / BUCKET_TOKENS)
            for number in range(repeats if buckets else 0):
                first_bucket = passes[-1].first_bucket + passes[-1].buckets if passes else 0
                passes.append(Pass(seq_len, fate, number, first_bucket, buckets))
    return passes


def _room(seq_len: int, settings: PreprocessSettings) -> int:
    return seq_len - (2 if settings.pairs == "none" else 3)


def scatter(
    item: tuple[TokenBlock, np.ndarray, np.ndarray], passes: list[Pass], settings: PreprocessSettings, words: np.ndarray
) -> Path:
    """Writes a file with one record batch per bucket. `item` is a block with its documents' ids and fates."""
    block, document_ids, fates = item
    ids, sentence_lengths = block.read()
    bounds, sentence_bounds = ragged.offsets_of(block.lengths), ragged.offsets_of(sentence_lengths)
    is_word_bound = np.append(words[ids], True)
    is_word_bound[sentence_bounds] = True
    word_bounds = np.flatnonzero(is_word_bound)

    path = block.path.with_suffix(f".chunks-{block.batch}")
    id_lists = pa.list_(pa.from_numpy_dtype(ids.dtype))
    schema = pa.schema({"ids": id_lists, "a_length": pa.uint16(), "document": pa.uint64(), "key": pa.uint64()})
    with pa.ipc.new_file(str(path), schema) as writer:
        for one in passes:
            own = fates == one.fate
            text = Documents(document_ids[own], bounds[:-1][own], bounds[1:][own], sentence_bounds, word_bounds)
            room, paired = _room(one.seq_len, settings), settings.pairs != "none"
            chunks = cut_chunks(text, room, paired, settings.short_rows, one.seed(settings.seed))
            bucket_of = chunks.keys % np.uint64(one.buckets)
            order = np.argsort(bucket_of, kind="stable")
            lists = ragged.to_arrow(
                ids[ragged.ranges(chunks.starts[order], chunks.lengths[order])], chunks.lengths[order]
            )
            columns = [lists, chunks.a_lengths[order], chunks.document_ids[order], chunks.keys[order]]
            batch = pa.record_batch(columns, schema=schema)
            edges = np.searchsorted(bucket_of[order], np.arange(one.buckets + 1, dtype=np.uint64))
            for bucket in range(one.buckets):
                writer.write_batch(batch[edges[bucket] : edges[bucket + 1]])
    return path


def _join(ids: np.ndarray, a: Segments, b: Segments, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Flat rows of [CLS] A [SEP] B [SEP], and their lengths."""
    source = np.append(ids, np.array([tokenizer.cls, tokenizer.sep], ids.dtype))
    one = np.ones_like(a.starts)
    cls, sep = one * len(ids), one * (len(ids) + 1)
    starts = np.stack([cls, a.starts, sep, b.starts, sep], axis=1)
    lengths = np.stack([one, a.lengths, one, b.lengths, b.lengths > 0], axis=1)
    return source[ragged.ranges(starts.ravel(), lengths.ravel())], lengths.sum(axis=1)


def _make_rows(
    chunks: pa.Table, seq_len: int, settings: PreprocessSettings, tokenizer: Tokenizer, rng: np.random.Generator
) -> pa.RecordBatch:
    ids, chunk_lengths = ragged.from_arrow(chunks["ids"])
    starts, documents = ragged.offsets_of(chunk_lengths)[:-1], chunks["document"].to_numpy()
    a_lengths = chunks["a_length"].to_numpy().astype(np.int64)
    order = np.argsort(chunks["key"].to_numpy(), kind="stable")
    a = Segments(starts, a_lengths, documents).take(order)
    b = Segments(starts + a_lengths, chunk_lengths - a_lengths, documents).take(order)
    a, b, labels = label_pairs(settings.pairs, a, b, _room(seq_len, settings), rng)

    rows, lengths = _join(ids, a, b, tokenizer)
    offsets = ragged.offsets_of(lengths)
    positions = masks.choose_positions(tokenizer.is_ordinary[rows], lengths, settings.mask_rate, rng)
    masked_counts = np.diff(np.searchsorted(positions, offsets))
    positions_in_row = (positions - np.repeat(offsets[:-1], masked_counts)).astype(np.uint16)
    columns = {
        "input_ids": ragged.to_arrow(masks.hide(rows, positions, tokenizer, rng), lengths),
        "word_starts": ragged.to_arrow(tokenizer.starts_word[rows], lengths),
        "b_start": a.lengths + 2,
        "masked_positions": ragged.to_arrow(positions_in_row, masked_counts),
        "masked_ids": ragged.to_arrow(rows[positions], masked_counts),
        "next_sentence_label": labels,
        "doc_a": a.documents,
        "doc_b": b.documents,
    }
    return pa.RecordBatch.from_pydict(columns, schema=shards.schema(tokenizer))


def gather(
    item: tuple[Pass, int, Path], sources: list[Path], settings: PreprocessSettings, tokenizer: Tokenizer
) -> shards.ShardEntry:
    """Writes the shard for `item`: a pass, one of its buckets, and the shard's path."""
    one, bucket, path = item
    batches = []
    for source in sources:
        with pa.OSFile(str(source)) as file:
            batches.append(pa.ipc.open_file(file).get_batch(one.first_bucket + bucket))
    rng = np.random.default_rng([one.seed(settings.seed), bucket])
    return shards.write_shard(path, _make_rows(pa.Table.from_batches(batches), one.seq_len, settings, tokenizer, rng))
