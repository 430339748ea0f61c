"""Turning the documents of a user's pipeline into corpus files.

A collection has no order, and its bundles differ from run to run. So the documents are sorted by a hash of their text,
through files in scratch, and the shards are then the same on every runner.
"""

import itertools
import math
import secrets
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.stores import Location
from bertforge.preprocessing.corpus.sources import CorpusFile
from bertforge.preprocessing.execution.plans import Plan
from bertforge.preprocessing.pipeline.documents import Document
from bertforge.preprocessing.pipeline.job import Job
from bertforge.preprocessing.readers.sections import ReadOptions
from bertforge.preprocessing.stages.chunk_files import read_chunks

SPILLED_AT_ONCE = 1 << 26  # characters
MOST_TEXT = 200 * 10**9  # bytes: a bucket, a 1,024th of that, is sorted in memory
_BUCKETS, _FILE_BYTES = 1024, 1 << 24
_SCHEMA = pa.schema({"bucket": pa.int16(), "text": pa.large_string(), "id": pa.string(), "url": pa.string()})


class Spill(NamedTuple):
    """A file with a record batch for each bucket that it has documents of."""

    path: Location
    offsets: np.ndarray
    text_bytes: int


def spill(documents: list[Document], folder: Location) -> Spill:
    texts = [document.text.encode(errors="replace") for document in documents]
    buckets = np.array([zlib.crc32(text) % _BUCKETS for text in texts], np.int16)
    columns = [buckets, texts, [document.id for document in documents], [document.url for document in documents]]
    batch = pa.record_batch(columns, schema=_SCHEMA).sort_by("bucket")
    path, offsets = folder / f"spill-{secrets.token_hex(12)}", [0]
    with stores.writing(path) as file:
        for start, stop in itertools.pairwise(np.searchsorted(np.sort(buckets), np.arange(_BUCKETS + 1))):
            offsets.append(offsets[-1] + (file.write(batch[start:stop].serialize()) if stop > start else 0))
    return Spill(path, np.array(offsets), sum(map(len, texts)))


def _collect(
    number: int, spills: list[Spill], bounds: np.ndarray, folder: Location, options: ReadOptions
) -> CorpusFile:
    extents = np.array([one.offsets[bounds[number : number + 2]] for one in spills])
    table = read_chunks([one.path for one in spills], extents, _SCHEMA)
    table = table.sort_by([(name, "ascending") for name in _SCHEMA.names])
    pq.write_table(table.drop_columns("bucket"), sink := pa.BufferOutputStream(), row_group_size=1000)
    stores.write_bytes(path := folder / f"documents-{number:04}.parquet", content := sink.getvalue().to_pybytes())
    return CorpusFile(path, number, 0, len(content), max(table["text"].nbytes, 1), options)


def plan_collect(job: Job, spills: list[Spill]) -> Plan:
    total, settings = sum(one.text_bytes for one in spills), job.request.settings
    if not total:
        raise UserError("the pipeline gave the job no text. Check the steps before it.")
    if total > MOST_TEXT:
        raise UserError(
            f"the pipeline gave the job {total / 1e9:.0f} GB of text, over the limit of {MOST_TEXT / 1e9:.0f}. "
            "Write the documents to files, and give the job those as its input."
        )
    files = min(math.ceil(total / _FILE_BYTES), _BUCKETS)
    bounds = np.arange(files + 1) * _BUCKETS // files
    options = ReadOptions("parquet", text_field="text", language=settings.language, clean=settings.clean)
    work = partial(_collect, spills=spills, bounds=bounds, folder=job.scratch.work, options=options)
    return Plan.of_items(work, ((total // files, number) for number in range(files)))
