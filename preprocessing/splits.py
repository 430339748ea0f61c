"""Giving each document its id and its fate: training, validation, or dropped as a duplicate."""

import hashlib
from dataclasses import dataclass

import numpy as np

from bertforge.preprocessing.draws import draw
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.tokenizing import TokenBlock

TRAIN, VALIDATION, DUPLICATE = 0, 1, 2
_FILE_SHIFT = 40


@dataclass
class DocumentTable:
    """One entry per document, in corpus order."""

    ids: np.ndarray
    lengths: np.ndarray
    fates: np.ndarray
    fingerprint: str

    def tokens(self, fate: int) -> int:
        return int(self.lengths[self.fates == fate].sum())

    def count(self, fate: int) -> int:
        return int(np.count_nonzero(self.fates == fate))


def documents_needed(settings: PreprocessSettings) -> int:
    return 2 if settings.pairs == "nsp" else 1


def _hold_out(table: DocumentTable, hashes: np.ndarray, settings: PreprocessSettings) -> np.ndarray:
    budget = min(settings.validation_tokens, settings.validation_share * table.tokens(TRAIN))
    needed = documents_needed(settings)
    candidates = np.flatnonzero((table.fates == TRAIN) & (table.lengths * needed <= budget) & (table.lengths >= needed))
    candidates = candidates[np.argsort(draw(settings.seed, hashes[candidates]), kind="stable")]
    chosen = candidates[np.cumsum(table.lengths[candidates]) <= budget]
    return chosen if needed <= len(chosen) <= table.count(TRAIN) - needed else chosen[:0]


def assign_documents(blocks: list[TokenBlock], settings: PreprocessSettings) -> DocumentTable:
    files = np.concatenate([block.file_indexes for block in blocks]).astype(np.int64)
    lengths = np.concatenate([block.lengths for block in blocks])
    hashes = np.concatenate([block.hashes for block in blocks])
    # The offset counts documents rather than bytes, so that line ends, encoding and compression leave ids alone.
    ids = (files << _FILE_SHIFT | (np.arange(len(files)) - np.searchsorted(files, files))).astype(np.uint64)

    fates = np.full(len(ids), TRAIN, np.int8)
    if settings.dedup:
        fates[:] = DUPLICATE
        fates[np.unique(hashes, return_index=True)[1]] = TRAIN
    table = DocumentTable(ids, lengths, fates, hashlib.sha256(ids.tobytes() + hashes.tobytes()).hexdigest()[:16])
    fates[_hold_out(table, hashes, settings)] = VALIDATION
    return table
