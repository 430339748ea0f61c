"""Cutting much text into words, and holding each distinct one once: most of a corpus repeats a few words.

All of it works on UTF-8 in arrays, in pieces that stay in the processor's cache. Nothing outlives a call.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa

from bertforge.preprocessing import ragged
from bertforge.preprocessing.tokenizer.bulk import bytes_of, texts_at
from bertforge.preprocessing.tokenizer.unspaced import HAN

Spans = tuple[np.ndarray, np.ndarray]  # where words start and stop, in bytes

TYPESET_MARKS = "–—‘’“”…"
_PIECE_BYTES, _PIECE_WORDS = 1 << 17, 1 << 14
_KEY_BYTES, _MOST_SLOT_BITS = 16, 19
_KEY = np.dtype((np.void, _KEY_BYTES))
# UTF-8 has neither byte, so one can fill up a short word's key, and the other mark a free slot.
_FILLER, _FREE = 0xFF, 0xFE
_FILLING = np.triu(np.full((_KEY_BYTES + 1, _KEY_BYTES), _FILLER, np.uint8)).view(np.uint64)  # by the word's length
_ODD_NUMBERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)
# Unicode's White_Space, as `tokenizers` knows it. Python's `isspace` takes four more characters.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_SPACE_CODES = np.sort([int.from_bytes(space.encode(), "big") for space in _WHITE_SPACE])


def _differ(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[words, 2] and [words, 2] -> [words]"""
    return (keys != others).view(np.uint16)[:, 0] != 0


class _ShortWords:
    """A hash table with one try: the first word to ask for a slot keeps it, and that is mostly the commonest one.

    It takes a third of the time of Arrow's `dictionary_encode`, which gets the few words that are left.
    """

    def __init__(self, data: np.ndarray) -> None:
        bits = min((len(data) // _KEY_BYTES + 2).bit_length(), _MOST_SLOT_BITS)
        self._shift = np.uint64(64 - bits)
        self._bytes = np.full((1 << bits, _KEY_BYTES), _FREE, np.uint8)
        padded = np.append(data, np.zeros(_KEY_BYTES, np.uint8))
        self._text_from = np.ndarray(len(data) + 1, _KEY, padded, strides=(1,))

    def __len__(self) -> int:
        return len(self._bytes)

    def place(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each word's slot, and the indexes of the words that did not get theirs."""
        keys = self._text_from[starts].view(np.uint64).reshape(-1, 2)
        keys |= _FILLING.take(lengths, axis=0, mode="clip")
        mixed = keys[:, 0] * _ODD_NUMBERS[0]
        mixed ^= mixed >> np.uint64(32)
        slots = ((mixed + keys[:, 1]) * _ODD_NUMBERS[1] >> self._shift).view(np.int64)
        held, is_long = self._bytes.view(np.uint64), lengths > _KEY_BYTES
        missing = np.flatnonzero(_differ(keys, held.take(slots, axis=0)) | is_long)
        new = missing[(self._bytes[:, 0][slots[missing]] == _FREE) & ~is_long[missing]]
        held.view(_KEY)[:, 0][slots[new]] = keys.view(_KEY)[:, 0][new]
        is_left = _differ(keys.take(missing, axis=0), held.take(slots[missing], axis=0)) | is_long[missing]
        return slots, missing[is_left]

    def words(self) -> tuple[np.ndarray, pa.Array]:
        """The slots that are taken, and their words."""
        taken = np.flatnonzero(self._bytes[:, 0] != _FREE)
        keys = self._bytes.take(taken, axis=0)
        is_text = keys != _FILLER
        halves = np.bitwise_count(is_text.view(np.uint64))
        return taken, texts_at(keys[is_text], ragged.offsets_of(halves[:, 0] + halves[:, 1]))


class Words:
    """Word i is distinct[which[i]]."""

    def __init__(self, data: np.ndarray, pieces: Iterable[Spans], marks: np.ndarray) -> None:
        """`pieces` are the words' places in `data`, in order. Words and tokens are counted up to each of `marks`."""
        table, nothing = _ShortWords(data), np.zeros(0, np.int64)
        slots, left, count, passed = [nothing.astype(np.int32)], [(nothing,) * 3], 0, 0
        self._before = np.zeros(len(marks), np.int64)
        for starts, stops in pieces:
            if not len(starts):
                continue
            lengths = stops - starts
            own_slots, own_left = table.place(starts, lengths)
            slots.append(own_slots.astype(np.int32))
            left.append((count + own_left, starts[own_left], lengths[own_left]))
            reached = int(np.searchsorted(marks, starts[-1], side="right"))
            self._before[passed:reached] = count + np.searchsorted(starts, marks[passed:reached])
            count, passed = count + len(starts), reached
        self._before[passed:] = count

        indexes, starts, lengths = map(np.concatenate, zip(*left, strict=True))
        others = texts_at(ragged.take_ranges(data, starts, lengths), ragged.offsets_of(lengths)).dictionary_encode()
        taken, short_words = table.words()
        numbers = np.zeros(len(table), np.int32)
        numbers[taken] = np.arange(len(taken))
        for own_slots in slots:
            own_slots[:] = numbers.take(own_slots)
        self.which = np.concatenate(slots)
        self.which[indexes] = len(taken) + others.indices.to_numpy()
        self.distinct = pa.concat_arrays([short_words, others.dictionary])

    def counted(self) -> Iterator[tuple[str, int]]:
        return zip(self.distinct.to_pylist(), np.bincount(self.which).tolist(), strict=True)

    def spread(self, ids: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the distinct words' ids and lengths to all the ids, and how many lie between each mark and the next."""
        ids, offsets = ragged.take_short_lists(ids, lengths, self.which, self._before)
        return ids, np.diff(offsets)


def between(bounds: np.ndarray, without: np.ndarray | None = None) -> Iterator[Spans]:
    """As pieces, the words from each bound to the next, but for those with the indexes `without`."""
    is_kept = np.ones(len(bounds) - 1, bool)
    is_kept[[] if without is None else without] = False
    for at in range(0, len(is_kept), _PIECE_WORDS):
        own, kept = bounds[at : at + _PIECE_WORDS + 1], is_kept[at : at + _PIECE_WORDS]
        yield own[:-1][kept], own[1:][kept]


def _pieces(data: np.ndarray, offsets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """A few whole texts at a time: their bytes, their offsets in those, and where they start."""
    firsts = np.union1d(np.searchsorted(offsets, np.arange(0, offsets[-1], _PIECE_BYTES)), len(offsets) - 1)
    for first, last in itertools.pairwise(firsts.tolist()):
        start = int(offsets[first])
        yield data[start : offsets[last]], offsets[first : last + 1] - start, start


def _is_within(data: np.ndarray, first: str, last: str) -> np.ndarray:
    return data - np.uint8(ord(first)) <= ord(last) - ord(first)


def _wide_characters(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places and the code points of the characters that have three bytes."""
    places = np.flatnonzero(_is_within(data, "\xe0", "\xef"))
    first, second, third = (data[at:].take(places).astype(np.uint16) for at in range(3))
    return places, first << 12 | (second & 0x3F) << 6 | third & 0x3F


@lru_cache
def _is_among(characters: str) -> np.ndarray:
    """By code point, up to three bytes. `characters` are as in a regular expression's brackets."""
    every = "".join(map(chr, range(1 << 16)))
    found = np.zeros(len(every), bool)
    for run in re.finditer(f"[{characters}]+", every) if characters else ():
        found[run.start() : run.end()] = True
    return found


def places_of(characters: str, data: np.ndarray) -> np.ndarray:
    """Where any of these characters start, all of which have three bytes."""
    places, codes = _wide_characters(data)
    return places[_is_among(characters).take(codes)]


def bert_words(texts: pa.Array, splits_han: bool) -> Words:
    """They end at spaces, and each common punctuation mark is one. BERT's own rules may cut them further."""

    def spans(data: np.ndarray, offsets: np.ndarray, start: int) -> Spans:
        is_text = data != ord(" ")
        is_alphanumeric = _is_within(data | 0x20, "a", "z") | _is_within(data, "0", "9")
        is_apart = _is_within(data, " ", "~") & ~is_alphanumeric
        is_bound = np.append(is_apart, True)
        is_bound[1:] |= is_apart
        is_bound[offsets] = True
        wide = places_of(TYPESET_MARKS + HAN * splits_han, data)
        is_bound[wide] = is_bound[wide + 3] = True
        return np.flatnonzero(is_bound[:-1] & is_text) + start, np.flatnonzero(is_bound[1:] & is_text) + (start + 1)

    data, offsets = bytes_of(texts)
    return Words(data, itertools.starmap(spans, _pieces(data, offsets)), offsets)


def _follows_space(data: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Whether the character before each of these places, which has several bytes, is white space."""
    found, code = np.zeros(len(places), bool), data[places - 1].astype(np.int64)
    for size in (2, 3):
        code |= data[np.maximum(places - size, 0)].astype(np.int64) << 8 * (size - 1)
        found |= _SPACE_CODES.take(np.searchsorted(_SPACE_CODES, code), mode="clip") == code
    return found


def spaced_bounds(
    data: np.ndarray, offsets: np.ndarray, spaces: bytes, apart: tuple[str, str] | None = None
) -> np.ndarray:
    """The texts' offsets, and the places where a run of white space begins with one of `spaces`.

    `apart` are two sets of three-byte characters: there is also a bound wherever one of each meet.
    """
    bounds = []
    for piece, own_offsets, start in _pieces(data, offsets):
        is_bound = np.zeros(len(piece) + 1, bool)
        for space in spaces:
            is_bound[:-1] |= piece == space
        is_bound[1:] &= (piece != ord(" ")) & ~_is_within(piece, "\t", "\r")
        after_wide = np.flatnonzero(is_bound[1:] & (piece >= 0x80)) + 1
        is_bound[after_wide] = ~_follows_space(piece, after_wide)
        if apart:
            places, codes = _wide_characters(piece)
            one, other = (_is_among(characters).take(codes) for characters in apart)
            meets = (one[:-1] & other[1:] | other[:-1] & one[1:]) & (np.diff(places) == 3)
            is_bound[places[1:][meets]] = True
        is_bound[own_offsets] = True
        bounds.append(np.flatnonzero(is_bound[:-1]) + start)
    return np.concatenate([*bounds, offsets[-1:]])
