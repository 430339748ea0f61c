"""Texts cut into words and punctuation, all at once.

The published thresholds were set with a splitter that makes a word of each comma and of the 's in "it's", so this one
does too. It looks only at a symbol's neighbours, and has no grammar or list of exceptions but a few abbreviations.
"""

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from bertforge.preprocessing import ragged

SENTENCE_ENDS = ".!?‼‽⁇⁈⁉。．！？｡؟۔।॥։።፧။។"
_UNSEEN, _SPACE, _SYMBOL, _DIGIT, _LOWER, _UPPER = range(6)
_KINDS = np.zeros(0x110000, np.uint8)  # by code point; filled as they are met
_MARGIN = 6  # spaces around the texts, so that every character has neighbours
_ABBREVIATIONS = "Mr Mrs Ms Dr St Mt Jr Prof Rev Gen Gov Sen Rep Inc Ltd Co Corp Bros vs Jan Feb Aug Sept Oct Nov Dec"
_CONTRACTIONS = "s S t d m ll re ve"


def _kind_of(character: str) -> int:
    if character.isspace():
        return _SPACE
    if character.isalpha() or unicodedata.category(character).startswith("M"):
        return _UPPER if character.isupper() else _LOWER
    return _DIGIT if character.isalnum() else _SYMBOL


def _kinds_of(codes: np.ndarray) -> np.ndarray:
    kinds = _KINDS.take(codes)
    if kinds.all():
        return kinds
    unseen = np.unique(codes[kinds == _UNSEEN])
    _KINDS[unseen] = [_kind_of(chr(code)) for code in unseen]
    return _KINDS.take(codes)


def _codes_of(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _among(codes: np.ndarray, characters: str) -> np.ndarray:
    return functools.reduce(np.logical_or, (codes == ord(character) for character in characters))


def _spell(codes: np.ndarray, kinds: np.ndarray, places: np.ndarray, step: int, words: str) -> np.ndarray:
    """Whether the letters just after (step=1) or before (step=-1) each place are one of these few short words."""
    spelled, goes_on = np.zeros(len(places), np.int64), np.ones(len(places), bool)
    for distance in range(_MARGIN - 1):
        at = places + step * (distance + 1)
        goes_on &= kinds[at] >= _DIGIT
        spelled |= (np.minimum(codes[at], 255) * goes_on).astype(np.int64) << 8 * distance
    return np.isin(spelled, [int.from_bytes(word[::step].encode(), "little") for word in words.split()])


def _word_starts(codes: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """By character: whether a word starts there."""
    symbols = np.flatnonzero(kinds == _SYMBOL)
    # A mark is one symbol, or a row of dots or dashes.
    repeats = (codes[symbols] == codes[symbols - 1]) & _among(codes[symbols], ".-/|~^@\\")
    first, last = symbols[~repeats], symbols[~np.roll(repeats, -1)]
    mark, before, after = codes[first], kinds[first - 1], kinds[last + 1]
    is_single, is_dot = first == last, mark == ord(".")

    # Marks with a letter or digit on both sides of their group are a part of the word, as in 3.14 and AT&T...
    opens, closes = before != _SYMBOL, after != _SYMBOL
    joined = ((before[opens] >= _DIGIT) & (after[closes] >= _DIGIT))[np.cumsum(opens) - 1]
    # ...but for those that stand between two words.
    joined &= ~(_among(mark, "-–—~:<>=/") & (before >= _DIGIT) & (after >= _LOWER) & (is_single | (mark == ord("-"))))
    joined &= ~(_among(mark, "-+*^") & (before == _DIGIT) & (after == _DIGIT))
    joined &= ~((mark == ord(",")) & (before >= _LOWER) & (after >= _LOWER))
    joined &= ~(is_dot & (before == _LOWER) & (after == _UPPER))
    joined &= ~((is_dot & ~is_single) | (mark == ord("…")))
    # These cling to a word's edge, as in -5 and @name.
    joined |= _among(mark, "-/|~^@\\") & ((before == _SPACE) | (after == _SPACE))

    dots = np.flatnonzero(is_dot & is_single & (before >= _LOWER) & (after <= _SYMBOL))
    two_before = first[dots] - 2
    is_initial = np.where(
        before[dots] == _UPPER,
        kinds[two_before] != _UPPER,
        (kinds[two_before] == _SPACE) | (codes[two_before] == ord(".")),
    )
    joined[dots] |= is_initial | _spell(codes, kinds, first[dots], -1, _ABBREVIATIONS)

    is_space = kinds == _SPACE
    starts = np.roll(is_space, 1)
    starts[first[~joined]] = starts[last[~joined] + 1] = True
    apostrophes = first[_among(mark, "'’") & joined]
    starts[apostrophes[_spell(codes, kinds, apostrophes, 1, _CONTRACTIONS)]] = True
    return starts & ~is_space


class Words:
    """Each array has an entry for each word, in the order of the texts."""

    def __init__(self, texts: Sequence[str]) -> None:
        codes = _codes_of(" " * _MARGIN + " ".join(texts) + " " * _MARGIN)
        kinds = _kinds_of(codes)
        starts, is_visible = _word_starts(codes, kinds), kinds != _SPACE
        text_starts = _MARGIN + ragged.offsets_of(np.fromiter(map(len, texts), np.int64) + 1)
        self.bounds = np.searchsorted(np.flatnonzero(starts), text_starts)  # each text's first word
        self.counts = np.diff(self.bounds)  # by text
        self.texts = np.repeat(np.arange(len(texts)), self.counts)

        self._codes = codes[is_visible]
        self.offsets = np.append(np.flatnonzero(starts[is_visible]), len(self._codes))  # with the spaces left out
        self.lengths = np.diff(self.offsets)
        highest = np.maximum.reduceat(kinds[is_visible], self.offsets[:-1])
        self.has_letter, self.is_punctuation = highest >= _LOWER, highest == _SYMBOL

    def sums(self, values: np.ndarray) -> np.ndarray:
        """By text."""
        return np.diff(ragged.offsets_of(values)[self.bounds])

    @functools.cached_property
    def _encoded(self) -> pa.DictionaryArray:
        buffers = [None, pa.py_buffer(self.offsets * self._codes.itemsize), pa.py_buffer(self._codes)]
        return pa.Array.from_buffers(pa.large_binary(), len(self.lengths), buffers).dictionary_encode()

    @property
    def ids(self) -> np.ndarray:
        """The same for the same word, and below the number of words."""
        return self._encoded.indices.to_numpy()

    def how_many_of(self, wanted: Sequence[str]) -> np.ndarray:
        """By text: how many different ones of these words it has."""
        import pyarrow.compute as pc

        spellings = pa.array([_codes_of(word).tobytes() for word in wanted], pa.large_binary())
        which = pc.index_in(self._encoded.dictionary, spellings).fill_null(-1).to_numpy()[self.ids]
        found = np.flatnonzero(which >= 0)
        has = np.zeros((len(self.counts), len(wanted)), bool)
        has[self.texts[found], which[found]] = True
        return has.sum(axis=1)

    def sentence_counts(self) -> np.ndarray:
        """By text: one, and another for each word that is the first after a full stop or the like."""
        is_end = (self.lengths == 1) & _among(self._codes[self.offsets[:-1]], SENTENCE_ENDS)
        proper = np.flatnonzero(~self.is_punctuation)
        texts, ends_before = self.texts[proper], np.cumsum(is_end)[proper]
        opens = (np.diff(ends_before) > 0) & (np.diff(texts) == 0)
        return (self.counts > 0) + np.bincount(texts[1:][opens], minlength=len(self.counts))
