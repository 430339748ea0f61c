"""Transforms on single documents. None of them sends text through a shuffle."""

import pickle
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.metrics import Metrics

from bertforge.files.errors import UserError
from bertforge.preprocessing.corpus.reading_keys import check_reading_keys
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.filter_settings import FilterSettings
from bertforge.preprocessing.filters.applying import apply_filters
from bertforge.preprocessing.filters.chain import chosen_filters
from bertforge.preprocessing.pipeline.arguments import RUNNER_KEYS, settings_from
from bertforge.preprocessing.readers.documents import SpacedDocument, cut_documents, id_of, text_of, url_of
from bertforge.preprocessing.readers.formats import cut_file, parse_section
from bertforge.preprocessing.settings import CorpusSettings

_METRICS = "bertforge"
_FILTERED_AT_ONCE = 1 << 20  # characters


class Document(NamedTuple):
    text: str
    id: str = ""
    url: str = ""
    source: str = ""


class DroppedDocument(NamedTuple):
    document: Document
    filter: str
    reason: str
    detail: str


def as_document(element: Any) -> Document:
    document = Document(element) if isinstance(element, str) else element
    if not (isinstance(document, Document) and all(isinstance(part, str) for part in document)):
        raise UserError(f"an element is {element!r:.80}. Give each document as a str, or as a Document of strs.")
    return document


def batches_of(characters: int) -> beam.PTransform:
    return beam.BatchElements(
        characters, characters, element_size_fn=lambda document: len(document.text) + 100, record_metrics=False
    )


def _read(pickled: bytes) -> Iterator[Document]:
    file, source = pickle.loads(pickled)
    for section in cut_file(file.path, file.options):
        documents = parse_section(section, file.options)
        for reason, count in (+section.dropped).items():
            Metrics.counter(_METRICS, f"left out: {reason}").inc(count)
        Metrics.counter(_METRICS, "documents read").inc(len(documents))
        yield from (Document(text_of(one), id_of(one), url_of(one), source) for one in documents)


class ReadDocuments(beam.PTransform):
    """A corpus as `Document`s, read a file to a worker. Takes the keys that say how `preprocess` reads."""

    def __init__(self, **keys: Any) -> None:
        super().__init__()
        refused = [*RUNNER_KEYS, "scratch", "workers", *(field.name for field in fields(FilterSettings))]
        corpus = find_corpus(settings_from(CorpusSettings, keys, refused, out="/dev/null", runner="beam"))
        check_reading_keys(corpus)
        self._files = [pickle.dumps((file, corpus.source_names[file.source])) for file in corpus.files if file.size]

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        return pipeline | "Files" >> beam.Create(self._files) | "Read" >> beam.FlatMap(_read)


class _Filter(beam.DoFn):
    def __init__(self, filters: bytes, language: str) -> None:
        self._pickled, self._language = filters, language

    def setup(self) -> None:
        self._filters = pickle.loads(self._pickled)

    def process(self, batch: list[Document]) -> Iterator[Document | DroppedDocument]:
        for source in dict.fromkeys(document.source for document in batch):
            own = [part for one in batch if one.source == source for part in _parts(one)]
            kept, rejected, _ = apply_filters(own, self._filters, self._language)
            yield from (Document(text_of(one), id_of(one), url_of(one), source) for one in kept)
            for one, step, reason, detail in rejected:
                Metrics.counter(_METRICS, f"dropped by {step}: {reason}").inc()
                yield DroppedDocument(Document(text_of(one), id_of(one), url_of(one), source), step, reason, detail)


def _parts(document: Document) -> Iterator[SpacedDocument]:
    """As a reader would give it: a very long text is several documents."""
    return cut_documents(document.text.split("\n"), id=document.id, url=document.url)  # type: ignore[return-value]


class FilterDocuments(beam.PTransform):
    """From `Document`s or strs to (the kept `Document`s, the `DroppedDocument`s). Takes the filters' keys."""

    def __init__(self, language: str = "auto", **keys: Any) -> None:
        super().__init__()
        if not (filters := chosen_filters(settings_from(FilterSettings, keys))):
            raise UserError("FilterDocuments has no filter. Give it filters or keep_languages.")
        self._filter = _Filter(pickle.dumps(filters), language)

    def expand(self, documents: beam.PCollection) -> tuple[beam.PCollection, beam.PCollection]:
        batches = documents | "Check" >> beam.Map(as_document) | "Batch" >> batches_of(_FILTERED_AT_ONCE)
        verdicts = batches | "Judge" >> beam.ParDo(self._filter)
        # Not tagged outputs, which Dask's runner mixes up.
        kept = verdicts | "Kept" >> beam.Filter(isinstance, Document).with_output_types(Document)
        return kept, verdicts | "Dropped" >> beam.Filter(isinstance, DroppedDocument).with_output_types(DroppedDocument)
