"""Choosing the tokens to predict, and hiding them: 80% become [MASK], 10% a random token, and 10% stay.

All chance comes from `noise`, 32 random bits for each token, so a row's masks do not depend on the rows beside it.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bertforge.preprocessing.hashing import below, uniform
from bertforge.preprocessing.ragged import look_up, offsets_of, ranges, to_arrow
from bertforge.preprocessing.tokenizer.encoding import Tokenizer

_SPAN_END_CHANCE, _LONGEST_SPAN = 0.2, 10  # in words, as in SpanBERT
_TOKENS_AT_ONCE = 1 << 20  # each takes up to 50 bytes meanwhile
_COUNT, _SPAN, _ROUNDING, _ACTION, _REPLACEMENT = range(5)  # what a random number is drawn for


@dataclass(frozen=True)
class Masking:
    unit: str  # token, whole_word or span
    rate: float


def _wanted(eligible: np.ndarray, offsets: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
    """For each row, `rate` of its eligible tokens, and at least one. Rounding at random keeps the rate exact."""
    available = np.add.reduceat(eligible, offsets[:-1], dtype=np.int64)
    rounded = (available * rate + uniform(noise[offsets[:-1]], _COUNT)).astype(np.int64)
    return np.minimum(np.maximum(rounded, 1), available)


def _choose_tokens(eligible: np.ndarray, lengths: np.ndarray, wanted: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Each row takes its tokens with the smallest random keys. The column, in the low bits, breaks ties."""
    never = np.iinfo(np.uint32).max
    columns = np.arange(lengths.max(), dtype=np.uint32)
    inside = columns < lengths.astype(np.uint32)[:, None]
    keys = np.full(inside.shape, never, np.uint32)
    keys[inside] = np.where(eligible, noise << 16, never)
    keys |= columns
    keys.sort(axis=1)
    is_wanted = columns[: wanted.max()] < wanted[:, None]
    chosen = np.where(is_wanted, keys[:, : wanted.max()] & 0xFFFF, never)
    chosen.sort(axis=1)
    return chosen[is_wanted] + np.repeat(offsets_of(lengths)[:-1], wanted)


def _words(
    eligible: np.ndarray, word_starts: np.ndarray, unit: str, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each word starts, and the noise of the unit that it is in. No unit spans a token that is not eligible."""
    opens = eligible & ~np.append(False, eligible[:-1])
    words = np.flatnonzero(opens | (eligible & word_starts))
    if unit == "whole_word":
        return words, noise[words]
    opens_span = opens[words] | (uniform(noise[words], _SPAN) < _SPAN_END_CHANCE)
    number = np.arange(len(words))
    place_in_span = (number - np.maximum.accumulate(number * opens_span)) % _LONGEST_SPAN
    return words, noise[words[number - place_in_span]]


def _choose_words(
    starts: np.ndarray, keys: np.ndarray, eligible: np.ndarray, offsets: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(indexes, lengths) of the words that each row takes, in the order of their keys, until it has enough tokens."""
    eligible_before = offsets_of(eligible)
    sizes = np.diff(eligible_before[np.append(starts, len(eligible))])
    rows = np.searchsorted(offsets, starts, side="right") - 1
    order = np.argsort(rows << 32 | keys, kind="stable")
    before = offsets_of(sizes[order])[:-1] - eligible_before[offsets[rows]]
    # The word that crosses the count is taken with the chance that keeps the rate exact.
    chosen = np.sort(order[(before == 0) | (wanted[rows] - before > uniform(keys[order], _ROUNDING) * sizes[order])])
    return chosen, sizes[chosen]


def masked_columns(
    ids: np.ndarray,
    word_starts: np.ndarray,
    lengths: np.ndarray,
    noise: np.ndarray,
    masking: Masking,
    tokenizer: Tokenizer,
) -> dict[str, pa.Array]:
    """For flat rows, the shard's columns that the masks decide."""
    offsets = offsets_of(lengths)
    if len(lengths) > 1 and len(lengths) * int(lengths.max()) > _TOKENS_AT_ONCE:
        half = len(lengths) // 2
        first, second = (
            masked_columns(ids[own], word_starts[own], rows, noise[own], masking, tokenizer)
            for own, rows in ((slice(offsets[half]), lengths[:half]), (slice(offsets[half], None), lengths[half:]))
        )
        return {name: pa.concat_arrays([first[name], second[name]]) for name in first}

    eligible = look_up(tokenizer.is_ordinary, ids)
    wanted = _wanted(eligible, offsets, noise, masking.rate)
    if masking.unit == "token":
        positions = _choose_tokens(eligible, lengths, wanted, noise)
        actions = uniform(noise[positions], _ACTION)
    else:
        starts, keys = _words(eligible, word_starts, masking.unit, noise)
        chosen, sizes = _choose_words(starts, keys, eligible, offsets, wanted)
        positions, actions = ranges(starts[chosen], sizes), np.repeat(uniform(keys[chosen], _ACTION), sizes)

    # [MASK] never occurs downstream, so the model must learn not to trust the tokens that it does see.
    hidden, replaced, ordinary = ids.copy(), positions[actions >= 0.9], tokenizer.ordinary_ids
    hidden[positions[actions < 0.8]] = tokenizer.mask
    hidden[replaced] = ordinary[below(len(ordinary), noise[replaced], _REPLACEMENT)]
    counts = np.diff(np.searchsorted(positions, offsets))
    return {
        "input_ids": to_arrow(hidden, lengths),
        "masked_positions": to_arrow((positions - np.repeat(offsets[:-1], counts)).astype(np.uint16), counts),
        "masked_ids": to_arrow(ids[positions], counts),
    }
