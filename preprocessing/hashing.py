"""Hashes, and random numbers that depend on what they are drawn for, so that no division of the work changes them."""

from functools import cache

import numpy as np

_STEP, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def hash64(*keys: int | np.ndarray) -> np.ndarray:
    """64 random bits for each combination of the (broadcast) keys, by SplitMix64's mixing function."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state ^ np.asarray(key).astype(np.uint64, copy=False)
        state += _STEP
        state ^= state >> 30
        state *= _FIRST
        state ^= state >> 27
        state *= _SECOND
        state ^= state >> 31
    return state


def uniform(*keys: int | np.ndarray) -> np.ndarray:
    """In [0, 1)."""
    return (hash64(*keys) >> np.uint64(11)) * 2.0**-53


def below(limit: int | np.ndarray, *keys: int | np.ndarray) -> np.ndarray:
    """Whole numbers in [0, limit)."""
    return (uniform(*keys) * limit).astype(np.int64)


@cache
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the base and of its inverse modulo 2**64, which it has because it is odd."""
    base, inverse = (np.full(1 << bits, one, np.uint64) for one in (_STEP, pow(int(_STEP), -1, 1 << 64)))
    return np.cumprod(base), np.cumprod(inverse)


class SpanHashes:
    """A polynomial hash of any span of the values, in constant time: their sum at their places, over its place."""

    def __init__(self, values: np.ndarray) -> None:
        powers, self._inverses = _powers(len(values).bit_length())
        self._sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(values * powers[: len(values)], out=self._sums[1:])

    def __call__(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return (self._sums.take(stops) - self._sums.take(starts)) * self._inverses.take(starts)
