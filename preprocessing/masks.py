"""Choosing the tokens to predict, and hiding them: 80% become [MASK], 10% a random token, and 10% stay."""

import numpy as np

from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.tokenizer import Tokenizer


def choose_positions(eligible: np.ndarray, lengths: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Ascending indexes into the flat rows: `rate` of each row's eligible tokens, and at least one."""
    available = np.diff(offsets_of(eligible)[offsets_of(lengths)])
    # Rounding at random keeps the rate exact over rows of every length.
    wanted = np.minimum(np.maximum((available * rate + rng.random(len(lengths))).astype(np.int64), 1), available)

    # Each row takes its tokens with the smallest random keys. The column, in the low bits, breaks ties.
    columns = np.arange(lengths.max(initial=1), dtype=np.uint32)
    inside = columns < lengths[:, None]
    candidates = np.zeros_like(inside)
    candidates[inside] = eligible
    keys = rng.integers(0, 1 << 16, inside.shape, dtype=np.uint32) << 16 | rng.permutation(columns)
    keys[~candidates] = np.iinfo(np.uint32).max
    largest = np.sort(keys, axis=1)[np.arange(len(lengths)), wanted - 1]
    return np.flatnonzero((candidates & (keys <= largest[:, None]))[inside])


def hide(ids: np.ndarray, positions: np.ndarray, tokenizer: Tokenizer, rng: np.random.Generator) -> np.ndarray:
    # [MASK] never occurs downstream, so the model must learn not to trust the tokens that it does see.
    fate = rng.random(len(positions))
    hidden = ids.copy()
    hidden[positions[fate < 0.8]] = tokenizer.mask
    replaced = positions[fate >= 0.9]
    hidden[replaced] = rng.choice(np.flatnonzero(tokenizer.is_ordinary), len(replaced))
    return hidden
