"""The last stage of `preprocess`: collecting one bucket's chunks, pairing and masking them, and writing a shard."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bertforge.files.stores import Location
from bertforge.preprocessing import ragged
from bertforge.preprocessing.rows import masks
from bertforge.preprocessing.rows.pairs import Segments, join, label_pairs
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.shards.format import ShardEntry, batch_rows, schema, write_shard
from bertforge.preprocessing.stages.chunk_files import chunk_schema, read_chunks
from bertforge.preprocessing.stages.scatter import Pass
from bertforge.preprocessing.tokenizer.encoding import Tokenizer, marked_dtype
from bertforge.preprocessing.tokenizer.template import Template


@dataclass(frozen=True)
class Bucket:
    of: Pass
    number: int
    extents: np.ndarray  # [chunk files, 2]: where its record batches start and stop in each
    shard: Location


def _rows(chunks: pa.Table, bucket: Bucket, settings: PreprocessSettings, tokenizer: Tokenizer) -> Iterator[dict]:
    """The columns of each of the shard's record batches. One is small enough to stay in the processor's cache."""
    rng = np.random.default_rng([bucket.of.seed, bucket.number])
    tokens, chunk_lengths = ragged.from_arrow(chunks["tokens"])
    # Four bytes each, as a bucket of very short rows has millions.
    starts, documents = ragged.offsets_of(chunk_lengths)[:-1].astype(np.int32), chunks["document"].to_numpy()
    chunk_lengths, a_lengths = chunk_lengths.astype(np.int32), chunks["a_length"].to_numpy().astype(np.int32)
    order = np.argsort(chunks["key"].to_numpy(), kind="stable")
    a = Segments(starts, a_lengths, documents).take(order)
    b = Segments(starts + a_lengths, chunk_lengths - a_lengths, documents).take(order)
    a, b, labels = label_pairs(str(settings.pairs), a, b, chunks["source"].to_numpy()[order], bucket.of.room, rng)

    masking = masks.Masking(settings.masking, settings.mask_rate)
    template = tokenizer.template
    before, between, after = (tuple(index << 1 for index in ids) for ids in template[:3])
    marked_template = Template(before, between, after, template.b_is_segment_1)
    count = batch_rows(bucket.of.seq_len, tokenizer)
    for first in range(0, len(order), count):
        rows = slice(first, first + count)
        marked, lengths = join(tokens, a.take(rows), b.take(rows), marked_template)
        ids, word_starts = (marked >> 1).astype(tokenizer.dtype, copy=False), marked & 1 == 0
        noise = rng.integers(0, 1 << 32, len(ids), np.uint32)
        yield masks.masked_columns(ids, word_starts, lengths, noise, masking, tokenizer) | {
            "word_starts": ragged.to_arrow(word_starts, lengths),
            "b_start": template.b_starts(a.lengths[rows], lengths),
            "next_sentence_label": labels[rows],
            "doc_a": a.documents[rows],
            "doc_b": b.documents[rows],
        }


def gather(bucket: Bucket, files: list[Location], settings: PreprocessSettings, tokenizer: Tokenizer) -> ShardEntry:
    chunks = read_chunks(files, bucket.extents, chunk_schema(marked_dtype(tokenizer)))
    return write_shard(bucket.shard, schema(tokenizer), _rows(chunks, bucket, settings, tokenizer))
