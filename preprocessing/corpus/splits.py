"""Giving each document its id and its split (training, validation, or dropped as a duplicate), and mixing sources."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertforge.files.errors import UserError
from bertforge.preprocessing.corpus.counts import TokenBlock
from bertforge.preprocessing.corpus.sources import Corpus
from bertforge.preprocessing.hashing import hash64
from bertforge.preprocessing.settings import PreprocessSettings

TRAIN, VALIDATION, DUPLICATE, NEAR_DUPLICATE = 0, 1, 2, 3
MOST_REPEATS = 1000
_FILE_SHIFT = 40
_SORTED_AT_ONCE, _MOST_SORTS = 1 << 20, 32
_CANDIDATES_TO_SPARE = 4  # times the validation tokens


class Clusters(NamedTuple):
    """What `dedup=near` has found, as indexes of documents."""

    firsts: np.ndarray  # by document: the first of its cluster
    isolated: np.ndarray  # the candidates for validation that resemble no other kept document


@dataclass
class DocumentTable:
    """One entry per document, in corpus order."""

    ids: np.ndarray
    lengths: np.ndarray
    sources: np.ndarray
    splits: np.ndarray
    fingerprint: str
    originals: np.ndarray  # the document that a dropped one repeats, as an index into this table; else its own index

    def chosen(self, split: int, source: int | None = None) -> np.ndarray:
        return (self.splits == split) & (source is None or self.sources == source)

    def tokens(self, split: int, source: int | None = None) -> int:
        return int(self.lengths.sum(where=self.chosen(split, source)))

    def count(self, split: int, source: int | None = None) -> int:
        return int(np.count_nonzero(self.chosen(split, source)))


def documents_needed(settings: PreprocessSettings) -> int:
    return 2 if settings.pairs == "nsp" else 1


def _document_ids(blocks: list[TokenBlock]) -> Iterator[np.ndarray]:
    """The offset counts documents rather than bytes, so that line ends, encoding and compression leave ids alone."""
    last_file, in_last_file = -1, 0
    for block in blocks:
        if len(files := block.file_indexes.astype(np.int64)):
            offsets = np.arange(len(files)) - np.searchsorted(files, files) + (files == last_file) * in_last_file
            last_file, in_last_file = files[-1], offsets[-1] + 1
            yield (files << _FILE_SHIFT | offsets).astype(np.uint64)


def _mark_copies(table: DocumentTable, hashes: np.ndarray) -> None:
    """Equal hashes have equal low bits, so a large corpus is sorted in parts, which take less memory."""
    parts = min(math.ceil(len(hashes) / _SORTED_AT_ONCE), _MOST_SORTS)
    part_of = hashes.astype(np.uint8) % np.uint8(parts)
    for part in range(parts):
        documents = np.flatnonzero(part_of == part)
        _, firsts, which = np.unique(hashes[documents], return_index=True, return_inverse=True)
        originals = documents[firsts][which]
        is_copy = originals != documents
        table.splits[documents[is_copy]], table.originals[documents[is_copy]] = DUPLICATE, originals[is_copy]


def drop_duplicates(
    blocks: list[TokenBlock], corpus: Corpus, settings: PreprocessSettings, firsts: np.ndarray | None = None
) -> tuple[DocumentTable, np.ndarray]:
    """The table with nothing held out yet, and the documents' hashes. `firsts` is that of `Clusters`."""
    lengths = np.concatenate([block.lengths for block in blocks])
    hashes = np.concatenate([block.hashes for block in blocks])
    ids = np.concatenate(list(_document_ids(blocks)))
    source_of = np.array([file.source for file in corpus.files], np.uint16)
    sources = np.concatenate([source_of[block.file_indexes] for block in blocks])
    fingerprint = hashlib.sha256()
    for column in (ids, hashes, sources):
        fingerprint.update(column.data)

    splits, originals = np.full(len(ids), TRAIN, np.int8), np.arange(len(ids))
    if firsts is not None:
        splits[firsts != originals], originals[:] = NEAR_DUPLICATE, firsts
    table = DocumentTable(ids, lengths, sources, splits, fingerprint.hexdigest()[:16], originals)
    if settings.dedup:
        _mark_copies(table, hashes)
    return table, hashes


def _draw(
    table: DocumentTable, hashes: np.ndarray, is_eligible: np.ndarray, tokens: float, settings: PreprocessSettings
) -> np.ndarray:
    """In a random order that depends on their content, the first eligible documents that come to at most `tokens`."""
    drawn = np.zeros(0, np.int64)
    for start in range(0, len(hashes), _SORTED_AT_ONCE):
        documents = np.append(drawn, start + np.flatnonzero(is_eligible[start : start + _SORTED_AT_ONCE]))
        keys = hash64(settings.seed, hashes[documents])
        if len(drawn) and table.lengths[drawn].sum() > tokens:
            in_reach = keys <= keys[len(drawn) - 1]
            documents, keys = documents[in_reach], keys[in_reach]
        documents = documents[np.argsort(keys, kind="stable")]
        # With the first that does not fit, since nothing after it may be taken.
        drawn = documents[: np.count_nonzero(np.cumsum(table.lengths[documents]) <= tokens) + 1]
    return drawn[np.cumsum(table.lengths[drawn]) <= tokens]


def _draw_by_source(
    table: DocumentTable,
    hashes: np.ndarray,
    is_eligible: np.ndarray,
    corpus: Corpus,
    settings: PreprocessSettings,
    times: int = 1,
) -> np.ndarray:
    """The sources' shares of the validation tokens follow the mix, but none gives more than `validation_share`."""
    total, needed, chosen = table.tokens(TRAIN), documents_needed(settings), []
    for source in range(len(corpus.source_names)):
        own = table.tokens(TRAIN, source)
        share = corpus.weights[source] if corpus.weights else own / total
        budget = min(share * settings.validation_tokens, settings.validation_share * min(own, share * total))
        fits = (table.lengths <= budget / needed) & (table.lengths >= needed)
        chosen.append(_draw(table, hashes, is_eligible & fits & (table.sources == source), times * budget, settings))
    return np.concatenate(chosen)


def validation_candidates(
    table: DocumentTable, hashes: np.ndarray, corpus: Corpus, settings: PreprocessSettings
) -> np.ndarray:
    """In corpus order: the documents that are first in line for validation, with enough to spare."""
    return np.sort(_draw_by_source(table, hashes, table.chosen(TRAIN), corpus, settings, _CANDIDATES_TO_SPARE))


def _without_copies_elsewhere(held_out: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    distinct, which, outside = np.unique(hashes[held_out], return_inverse=True, return_counts=True)
    for start in range(0, len(hashes), _SORTED_AT_ONCE):
        part = np.sort(hashes[start : start + _SORTED_AT_ONCE])
        outside -= np.searchsorted(part, distinct, side="right") - np.searchsorted(part, distinct)
    return held_out[outside[which] == 0]


def assign_documents(
    blocks: list[TokenBlock], corpus: Corpus, settings: PreprocessSettings, clusters: Clusters | None = None
) -> DocumentTable:
    """`clusters` are those of `dedup=near`."""
    table, hashes = drop_duplicates(blocks, corpus, settings, clusters.firsts if clusters else None)
    is_eligible = table.chosen(TRAIN)
    if clusters:
        is_eligible[:] = False
        is_eligible[clusters.isolated] = True
    held_out, needed = _draw_by_source(table, hashes, is_eligible, corpus, settings), documents_needed(settings)
    if not settings.dedup:  # even then, no document may be on both sides
        held_out = _without_copies_elsewhere(held_out, hashes)
    if needed <= len(held_out) <= table.count(TRAIN) - needed:
        table.splits[held_out] = VALIDATION
    return table


def source_repeats(table: DocumentTable, corpus: Corpus) -> np.ndarray:
    """How often each source's text is in one pass. The weights share a pass out, and leave its size as it is."""
    repeats = np.ones(len(corpus.source_names))
    for source, (name, weight) in enumerate(zip(corpus.source_names, corpus.weights or (), strict=False)):
        if not (own := table.tokens(TRAIN, source)):
            raise UserError(f"sources.{name} has no text but duplicates of other sources'. Leave it out.")
        repeats[source] = weight * table.tokens(TRAIN) / own
        if repeats[source] > MOST_REPEATS:
            raise UserError(
                f"sources.{name}.weight would repeat its {own:,} tokens {repeats[source]:,.0f} times a pass, over the "
                f"limit of {MOST_REPEATS:,}. A weight is a share of the tokens: lower it."
            )
    return repeats
