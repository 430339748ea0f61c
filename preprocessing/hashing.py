"""Random numbers that are a function of what they are drawn for, so that no division of the work can change them."""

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
