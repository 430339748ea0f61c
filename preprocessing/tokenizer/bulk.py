"""Handing much text to `tokenizers`, in calls that are neither too many nor too large."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers

from bertforge.files.errors import UserError
from bertforge.preprocessing.ragged import offsets_of, take_ranges

Encoded = tuple[np.ndarray, np.ndarray]  # all the texts' ids end to end, and each text's length

_TEXTS_A_CALL, _BYTES_A_CALL = 1 << 12, 1 << 19  # an Encoding is far larger than its ids
_PARTING = "\U0010ffff"  # Unicode keeps this code point out of all text
FEWEST_IN_ARRAYS = 2000  # distinct words; for fewer, the library is quicker than our own models in `arrays`
MOST_SOUGHT = 1000  # added tokens in one regular expression


def added_tokens_of(backend: tokenizers.Tokenizer) -> list[tokenizers.AddedToken]:
    return [token for _, token in sorted(backend.get_added_tokens_decoder().items())]


def without_added_tokens(backend: tokenizers.Tokenizer, model: Any = None) -> tokenizers.Tokenizer:
    """It shares its steps with `backend`: replace one, and never change it."""
    bare = tokenizers.Tokenizer(backend.model if model is None else model)
    for step in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(bare, step, getattr(backend, step))
    return bare


def as_array(texts: Sequence[str] | pa.Array) -> pa.Array:
    if isinstance(texts, pa.Array):
        return texts.cast(pa.large_string())
    try:
        return pa.array(texts, pa.large_string())
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise UserError(f"a text is not valid Unicode, at {near!a}. Decode it with its right encoding.") from None


def bytes_of(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The texts' UTF-8 end to end, and their offsets in it, without a copy."""
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset :][: len(texts) + 1]
    return np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def texts_at(data: np.ndarray, offsets: np.ndarray) -> pa.Array:
    """The reverse of `bytes_of`."""
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def _cuts(texts: pa.Array, most_texts: int, most_bytes: int) -> np.ndarray:
    offsets = bytes_of(texts)[1]
    by_size = np.searchsorted(offsets, np.arange(0, offsets[-1], most_bytes))
    return np.union1d(by_size, [*range(0, len(texts), most_texts), len(texts)])


def _in_calls(texts: pa.Array) -> list[pa.Array]:
    """Parts that are small enough to hand to the library."""
    return [
        texts[start:stop] for start, stop in itertools.pairwise(_cuts(texts, _TEXTS_A_CALL, _BYTES_A_CALL).tolist())
    ]


def encode_each(texts: pa.Array, backend: tokenizers.Tokenizer, dtype: type) -> Encoded:
    ids: list[np.ndarray] = [np.zeros(0, dtype)]
    lengths = [np.zeros(0, np.int64)]
    for part in _in_calls(texts):
        rows = [encoding.ids for encoding in backend.encode_batch_fast(part.to_pylist(), add_special_tokens=False)]
        ids.append(np.fromiter(itertools.chain.from_iterable(rows), dtype))
        lengths.append(np.fromiter(map(len, rows), np.int64))
    return np.concatenate(ids), np.concatenate(lengths)


def in_lines(words: pa.Array, parting: str, most_words: int = 256, most_bytes: int = 1 << 14) -> pa.Array:
    """A text costs the library more than a word does."""
    lines = pa.LargeListArray.from_arrays(_cuts(words, most_words, most_bytes), words)
    return pc.binary_join(lines, pa.scalar(parting, words.type))


def encode_in_lines(words: pa.Array, backend: tokenizers.Tokenizer, dtype: type) -> Encoded:
    """As `encode_each`, with the words in long lines and a token between them."""
    parting = without_added_tokens(backend)
    parting.add_tokens([*added_tokens_of(backend), tokenizers.AddedToken(_PARTING, normalized=False)])
    parting.encode_special_tokens = backend.encode_special_tokens
    ids, line_lengths = encode_each(in_lines(words, _PARTING), parting, np.uint32)
    is_parting = ids == parting.token_to_id(_PARTING)
    if np.count_nonzero(is_parting) + len(line_lengths) != len(words):  # a word holds that very character
        return encode_each(words, backend, dtype)
    ends = np.sort(np.append(np.flatnonzero(is_parting), np.cumsum(line_lengths)))
    return ids[~is_parting].astype(dtype), np.diff(offsets_of(~is_parting)[ends], prepend=0)


def encode_in_model(words: pa.Array, as_token: Callable[[str], str], model: Any, dtype: type) -> Encoded:
    """For words that the steps before the model would only write `as_token`. Those take two thirds of the time."""
    ids: list[np.ndarray] = [np.zeros(0, dtype)]
    lengths, parting = [np.zeros(0, np.int64)], as_token("\n")
    for line in in_lines(words, "\n").to_pylist():
        rows = list(map(model.tokenize, as_token(line).split(parting)))
        ids.append(np.array([token.id for row in rows for token in row], dtype))
        lengths.append(np.fromiter(map(len, rows), np.int64))
    return np.concatenate(ids), np.concatenate(lengths)


def interleaved(is_first: np.ndarray, first: Encoded, second: Encoded) -> Encoded:
    """Puts texts back in order that were encoded in two groups."""
    ids, lengths = map(np.concatenate, zip(first, second, strict=True))
    places = np.where(is_first, np.cumsum(is_first), len(first[1]) + np.cumsum(~is_first)) - 1
    return take_ranges(ids, offsets_of(lengths)[places], lengths[places]), lengths[places]


def encode_with_marks(
    texts: pa.Array, counts: np.ndarray, marks: np.ndarray, backend: tokenizers.Tokenizer, dtype: type
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `encode_each`, and also how many of its text's tokens lie before each mark.

    Text i has counts[i] marks. Each is a place in its text, in bytes, and they are in order.
    """
    marks_by_text = iter(np.split(marks, np.cumsum(counts)))
    ids: list[np.ndarray] = []
    before = []
    for part in _in_calls(texts):
        strings = part.to_pylist()
        for text, encoding in zip(strings, backend.encode_batch(strings, add_special_tokens=False), strict=True):
            opens_character = np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80
            ends = np.maximum.accumulate(np.array([end for _, end in encoding.offsets], np.int64))
            before.append(np.searchsorted(ends, offsets_of(opens_character)[next(marks_by_text)], side="right"))
            ids.append(np.array(encoding.ids, dtype))
    return np.concatenate(ids), np.fromiter(map(len, ids), np.int64), np.concatenate(before)
