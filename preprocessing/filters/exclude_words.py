"""Text as hashed words, and runs of them, whatever its case, accents, punctuation and spacing.

A word is a run of letters or digits. In a script without spaces each letter stands alone, and counts as part of a word.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

from bertforge.preprocessing import ragged
from bertforge.preprocessing.hashing import SpanHashes, hash64
from bertforge.preprocessing.tokenizer.unspaced import HAN, KANA, SCRIPTS

BLOCK_CHARACTERS = 1 << 16  # hashed at a time, so that the arrays stay in the processor's cache
WORD = 12  # the weight of one. A Chinese character has 8, a kana 4, and a letter of Thai and its like 3
_SEPARATOR, _IGNORED = 0, 1
_UNSPACED = {f"{HAN}\U00020000-\U000323af": 8, KANA: 4, SCRIPTS: 3}
_LAST_LETTER = 0x323AF
# Where tokenizers for English cut inside a word.
_REJOINED = {" n't": "n't", " n’t": "n’t", "cannot": "can not"}


@cache
def _weights() -> np.ndarray:
    """By code point: what a word or a letter of its script weighs, or that it is none."""
    kinds = dict.fromkeys(("Mn", "Me", "Cf"), _IGNORED)
    kinds |= dict.fromkeys(("Lu", "Ll", "Lt", "Lm", "Lo", "Mc", "Nd", "Nl", "No"), WORD)
    weights = np.zeros(0x110000, np.uint8)
    categories = map(unicodedata.category, map(chr, range(_LAST_LETTER + 1)))
    weights[: _LAST_LETTER + 1] = [kinds.get(category, _SEPARATOR) for category in categories]
    weights[0x200B] = _SEPARATOR  # the zero-width space
    for ranges, weight in _UNSPACED.items():
        for first, last in re.findall("(.)-(.)", ranges):
            own = weights[ord(first) : ord(last) + 1]
            own[own == WORD] = weight
    return weights


def _folded(text: str) -> str:
    lines = text.split("\n")  # most are ASCII, which is many times quicker
    text = "\n".join([one.lower() if one.isascii() else unicodedata.normalize("NFKD", one).casefold() for one in lines])
    for spelt, joined in _REJOINED.items():
        text = text.replace(spelt, joined)
    return text


class Words:
    """Those of several texts, end to end."""

    def __init__(self, texts: Sequence[str]) -> None:
        folded = [_folded(text) for text in texts]
        codes = np.frombuffer("\n".join(["", *folded, ""]).encode("utf-32-le", "replace"), np.uint32)
        text_starts = ragged.offsets_of(np.array([len(text) + 1 for text in folded]))
        weights = _weights().take(codes)
        if len(ignored := np.flatnonzero(weights == _IGNORED)):
            codes, weights = np.delete(codes, ignored), np.delete(weights, ignored)
            text_starts -= np.searchsorted(ignored, text_starts)
        is_spaced, is_letter = weights == WORD, weights != _SEPARATOR
        is_edge = ~(is_spaced[:-1] & is_spaced[1:])
        self._codes = codes
        self._starts = np.flatnonzero(is_letter[1:] & is_edge) + 1
        self._stops = np.flatnonzero(is_letter[:-1] & is_edge) + 1
        self.hashes = SpanHashes(hash64(SpanHashes(codes)(self._starts, self._stops)))  # of runs: (first words, stops)
        self.bounds = np.searchsorted(self._starts, text_starts)  # each text's first word, and last the end
        self.weight_before = ragged.offsets_of(weights[self._starts])  # each word
        self.text_stops = np.repeat(self.bounds[1:], np.diff(self.bounds))  # by word

    def runs(self, words: int) -> tuple[np.ndarray, np.ndarray]:
        """(first words, stops) of every run of so many words that lies within one text."""
        firsts = np.arange(len(self._starts))
        stops, needed = firsts + words, self.weight_before[:-1] + WORD * words
        too_light = np.flatnonzero(self.weight_before.take(stops, mode="clip") < needed)
        stops[too_light] = np.searchsorted(self.weight_before, needed[too_light])
        fits = stops <= self.text_stops
        return firsts[fits], stops[fits]

    def are_mostly_numbers(self, firsts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        initials = self._codes[self._starts]
        numbers_before = ragged.offsets_of((initials >= ord("0")) & (initials <= ord("9")))
        return 2 * (numbers_before[stops] - numbers_before[firsts]) > stops - firsts

    def shown(self, first: int, stop: int) -> str:
        text = self._codes[self._starts[first] : self._stops[stop - 1]].tobytes().decode("utf-32-le")
        return unicodedata.normalize("NFC", " ".join(text.split()))
