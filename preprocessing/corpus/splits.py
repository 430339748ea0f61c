"""Giving each document its id and its split (training, validation, or dropped as a duplicate), and mixing sources."""

import hashlib
from dataclasses import dataclass

import numpy as np

from bertforge.files.errors import UserError
from bertforge.preprocessing.corpus.counts import TokenBlock
from bertforge.preprocessing.corpus.sources import Corpus
from bertforge.preprocessing.hashing import hash64
from bertforge.preprocessing.settings import PreprocessSettings

TRAIN, VALIDATION, DUPLICATE, NEAR_DUPLICATE = 0, 1, 2, 3
MOST_REPEATS = 1000
_FILE_SHIFT = 40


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
        return int(self.lengths[self.chosen(split, source)].sum())

    def count(self, split: int, source: int | None = None) -> int:
        return int(np.count_nonzero(self.chosen(split, source)))


def documents_needed(settings: PreprocessSettings) -> int:
    return 2 if settings.pairs == "nsp" else 1


def _hold_out(table: DocumentTable, hashes: np.ndarray, corpus: Corpus, settings: PreprocessSettings) -> np.ndarray:
    """The sources' shares of the validation tokens follow the mix, but none gives more than `validation_share`."""
    total, needed, chosen = table.tokens(TRAIN), documents_needed(settings), []
    for source in range(len(corpus.source_names)):
        own = table.tokens(TRAIN, source)
        share = corpus.weights[source] if corpus.weights else own / total
        budget = min(share * settings.validation_tokens, settings.validation_share * min(own, share * total))
        fits = (table.lengths * needed <= budget) & (table.lengths >= needed)
        candidates = np.flatnonzero(table.chosen(TRAIN, source) & fits)
        candidates = candidates[np.argsort(hash64(settings.seed, hashes[candidates]), kind="stable")]
        chosen.append(candidates[np.cumsum(table.lengths[candidates]) <= budget])
    held_out = np.concatenate(chosen)
    if not settings.dedup:  # even then, no document may be on both sides
        held_out = held_out[~np.isin(hashes[held_out], np.delete(hashes, held_out))]
    return held_out if needed <= len(held_out) <= table.count(TRAIN) - needed else held_out[:0]


def assign_documents(
    blocks: list[TokenBlock], corpus: Corpus, settings: PreprocessSettings, clusters: np.ndarray | None = None
) -> DocumentTable:
    """With `dedup=near`, `clusters` has the first document of each one's cluster."""
    files = np.concatenate([block.file_indexes for block in blocks]).astype(np.int64)
    lengths = np.concatenate([block.lengths for block in blocks])
    hashes = np.concatenate([block.hashes for block in blocks])
    # The offset counts documents rather than bytes, so that line ends, encoding and compression leave ids alone.
    ids = (files << _FILE_SHIFT | (np.arange(len(files)) - np.searchsorted(files, files))).astype(np.uint64)
    sources = np.array([file.source for file in corpus.files], np.uint16)[files]

    splits = np.full(len(ids), TRAIN, np.int8)
    originals = np.arange(len(ids))
    if settings.dedup:
        _, firsts, which = np.unique(hashes, return_index=True, return_inverse=True)
        splits[:], originals = DUPLICATE, firsts[which]
        splits[firsts] = TRAIN
    fingerprint = hashlib.sha256(ids.tobytes() + hashes.tobytes() + sources.tobytes()).hexdigest()[:16]
    table = DocumentTable(ids, lengths, sources, splits, fingerprint, originals)
    splits[_hold_out(table, hashes, corpus, settings)] = VALIDATION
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
