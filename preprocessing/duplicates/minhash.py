"""MinHash signatures for about one hash a shingle, and similarities from them.

Each shingle is hashed into one of the signature's bins, which keeps the least. A short document leaves bins empty, so
it throws its shingles a few times more, and then hashes them all for each bin that is still empty. Whatever their
lengths, two documents agree in a bin with the probability of their Jaccard similarity.
"""

import numpy as np

from bertforge.preprocessing import ragged
from bertforge.preprocessing.hashing import hash64

SKETCH_BINS = 128  # a sketch is the lowest byte of each of these
DIGEST_WORDS = SKETCH_BINS * 2 // 64  # a digest is the lowest two bits of each
_ROUNDS = 7  # a value's top three bits hold its round
_EMPTY = np.uint64(2**64 - 1)
_PAIRS_AT_ONCE = 1 << 14


def _mixed(values: np.ndarray, seed: int) -> np.ndarray:
    """As `hash64`, but in place and so in half the time."""
    mixed = values ^ np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(32)
    return mixed


def _ranked(hashes: np.ndarray, round_number: int) -> np.ndarray:
    """Any value of an earlier round is less than all of a later one."""
    return hashes >> np.uint64(3) | np.uint64(round_number << 61)


def signatures_of(shingles: np.ndarray, counts: np.ndarray, bins: int) -> np.ndarray:
    """[documents, bins]. `counts` has each document's number of shingles. A union's signature is its parts' minimum."""
    signatures = np.full((len(counts), bins), _EMPTY)
    starts, unfilled, thrown = ragged.offsets_of(counts), np.flatnonzero(counts), shingles
    for round_number in range(_ROUNDS):
        hashes = _mixed(thrown, round_number)
        places = (hashes & np.uint64(0xFFFFFFFF)).view(np.int64) * bins >> 32
        places += np.repeat(unfilled * bins, counts[unfilled])
        np.minimum.at(signatures.reshape(-1), places, _ranked(hashes, round_number))
        unfilled = unfilled[(signatures[unfilled] == _EMPTY).any(axis=1)]
        if not len(unfilled):
            return signatures
        thrown = shingles[ragged.ranges(starts[unfilled], counts[unfilled])]

    rows, empty_bins = np.nonzero(signatures[unfilled] == _EMPTY)
    sizes = counts[unfilled][rows]
    hashes = _mixed(thrown, _ROUNDS).take(ragged.ranges(ragged.offsets_of(counts[unfilled])[rows], sizes))
    hashes *= np.repeat((hash64(np.arange(bins)) | np.uint64(1))[empty_bins], sizes)
    least = np.minimum.reduceat(hashes, ragged.offsets_of(sizes)[:-1])
    signatures[unfilled[rows], empty_bins] = _ranked(least >> np.uint64(21), _ROUNDS)  # a product's low bits are poor
    return signatures


def has_shingles(signatures: np.ndarray) -> np.ndarray:
    return signatures[:, 0] != _EMPTY


def band_keys(signatures: np.ndarray, bands: int, rows: int) -> np.ndarray:
    """[documents, bands]: equal where two documents agree in the whole of the same band."""
    banded = signatures[:, : bands * rows].reshape(-1, bands, rows)
    keys = np.arange(bands, dtype=np.uint64)
    for row in range(rows):
        keys = keys * np.uint64(0xD6E8FEB86659FD93) + banded[:, :, row]
    return _mixed(keys, 0)


def sketches_of(signatures: np.ndarray) -> np.ndarray:
    """[documents, SKETCH_BINS] bytes. They are all 0 for a document with no shingle."""
    return signatures[:, :SKETCH_BINS].astype(np.uint8) * has_shingles(signatures)[:, None]


def digests_of(sketches: np.ndarray) -> np.ndarray:
    """[documents, DIGEST_WORDS]"""
    words = sketches.view(np.uint64).reshape(-1, 4, DIGEST_WORDS) & np.uint64(0x0303030303030303)
    return words[:, 0] | words[:, 1] << np.uint64(2) | words[:, 2] << np.uint64(4) | words[:, 3] << np.uint64(6)


def _similarity(differing: np.ndarray, bits: int) -> np.ndarray:
    """Bins that differ still agree in their lowest bits by chance."""
    return 1 - differing / (SKETCH_BINS * (1 - 2.0**-bits))


def sketch_similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _similarity(np.count_nonzero(first != second, axis=1), 8)


def are_similar(digests: np.ndarray, first: np.ndarray, second: np.ndarray, threshold: float) -> np.ndarray:
    """For each pair of indexes into `digests`."""
    similar = np.empty(len(first), bool)
    for start in range(0, len(first), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        bits = digests[first[part]] ^ digests[second[part]]
        differing = np.bitwise_count((bits | bits >> np.uint64(1)) & np.uint64(0x5555555555555555)).sum(axis=1)
        similar[part] = _similarity(differing, 2) >= threshold
    return similar
