"""Hashing the word n-grams of tokenized documents.

The tokens are spelt out again, so that the words are the same with any tokenizer. A word is a run of letters and
digits, without case or accents, or one character of a script that has no spaces. Punctuation only parts words.
"""

import re
import unicodedata
import zlib
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bertforge.preprocessing.dedup_settings import NearSettings
from bertforge.preprocessing.hashing import SpanHashes, hash64
from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.tokenizer.bert_style import CONTINUATION, WORD_START
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.unspaced import HAN, KANA, SCRIPTS
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

# A character's code is a hash, with its kind in the lowest three bits. The kinds from _END on are words of their own.
_SPACE, _LETTER, _DIGIT, _ACCENT, _END, _UNKNOWN, _ALONE = 0, 1, 2, 3, 4, 5, 6
_KIND, _UNSEEN = 7, 0
_END_TEXT, _UNKNOWN_TEXT = "\0", "\ufffd"
_UNSPACED = re.compile(f"[{HAN}{KANA}{SCRIPTS}\uf900-\ufaff\U00020000-\U0003ffff]")
_WORD_BASE, _ANY_NUMBER = np.uint64(0xD6E8FEB86659FD93), np.uint64(0x2545F4914F6CDD1D)


def spelling_table(tokenizer: Tokenizer) -> pa.Array:
    """The UTF-8 of each id, and last the mark for the end of a document."""
    if isinstance(tokenizer, WholeTextTokenizer):
        spellings = list(tokenizer.spellings)
    else:
        spellings = [
            (f" {token.removeprefix(WORD_START)}" if starts else token.removeprefix(CONTINUATION)).encode()
            for token, starts in zip(tokenizer.tokens, tokenizer.starts_word, strict=True)
        ]
    if tokenizer.unk is not None:
        spellings[tokenizer.unk] = _UNKNOWN_TEXT.encode()
    end = _END_TEXT.encode()
    return pa.array([*(spelling.replace(end, b" ") for spelling in spellings), end], pa.binary())


def _kind_of(character: str) -> int:
    category = unicodedata.category(character)
    if character in (_END_TEXT, _UNKNOWN_TEXT):
        return _END if character == _END_TEXT else _UNKNOWN
    if category in ("Mn", "Me", "Cf"):
        return _ACCENT
    if category == "Nd":
        return _DIGIT
    if category[0] in "LMN":
        return _ALONE if _UNSPACED.match(character) else _LETTER
    return _ALONE if category in ("So", "Co", "Cn") else _SPACE  # pictures and unassigned characters


def _code_of(character: str) -> int:
    plain = "".join(part for part in unicodedata.normalize("NFKD", character) if unicodedata.category(part) != "Mn")
    kind = _kind_of(character)
    return (zlib.crc32(plain.casefold().encode()) | 8) & ~_KIND | kind


@cache
def _code_table() -> np.ndarray:
    """By code point. It is filled as characters turn up."""
    return np.full(0x110000, _UNSEEN, np.uint32)


def _character_codes(text: bytes) -> np.ndarray:
    if text.isascii():
        points = np.frombuffer(text, np.uint8)
    else:
        points = np.frombuffer(text.decode(errors="replace").encode("utf-32-le"), np.uint32)
    table = _code_table()
    codes = table.take(points)
    if not codes.all():
        unseen = np.unique(points[codes == _UNSEEN])
        table[unseen] = [_code_of(chr(point)) for point in unseen]
        codes = table.take(points)
    return codes


class _Words(NamedTuple):
    hashes: np.ndarray
    starts: np.ndarray
    character_kinds: np.ndarray

    def are_numbers(self) -> np.ndarray:
        has_letter = np.logical_or.reduceat(self.character_kinds == _LETTER, self.starts)
        return (self.character_kinds[self.starts] == _DIGIT) & ~has_letter


def _words(text: bytes) -> _Words:
    codes = _character_codes(text)
    kinds = codes.astype(np.uint8) & _KIND
    if (is_accent := kinds == _ACCENT).any():
        codes, kinds = codes[~is_accent], kinds[~is_accent]
    in_word, is_alone = kinds != _SPACE, kinds >= _END
    opens = in_word.copy()
    opens[1:] &= ~in_word[:-1] | is_alone[:-1] | is_alone[1:]
    starts = np.flatnonzero(opens)

    codes *= in_word  # so that a word's span may run up to the next word
    hashes = SpanHashes(codes)(starts, np.append(starts, len(codes))[1:])
    return _Words(hashes ^ (hashes >> np.uint64(29)), starts, kinds)


def _in_windows(flags: np.ndarray, ngram: int) -> np.ndarray:
    """How many are set in each window of `ngram`."""
    count = len(flags) - ngram + 1
    totals = np.zeros(count, np.uint8)
    for place in range(ngram):
        totals += flags[place : place + count].view(np.uint8)
    return totals


def _combined(words: np.ndarray, ngram: int) -> np.ndarray:
    count = len(words) - ngram + 1
    shingles = words[:count].copy()
    for place in range(1, ngram):
        shingles *= _WORD_BASE
        shingles += words[place : place + count]
    return shingles


def hash_shingles(
    ids: np.ndarray, lengths: np.ndarray, salts: np.ndarray, spellings: pa.Array, near: NearSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The documents' shingles end to end, and how many each has. `salts` differ for documents with other tokens."""
    ended = np.insert(ids.astype(np.int32), offsets_of(lengths)[1:], len(spellings) - 1)
    _, offsets, data = spellings.take(ended).buffers()
    words = _words(data[: np.frombuffer(offsets, np.int32)[len(ended)]].to_pybytes())
    kinds, ngram = words.character_kinds.take(words.starts), near.ngram
    is_end, is_unknown = kinds == _END, kinds == _UNKNOWN
    ends = np.flatnonzero(is_end)
    counts = np.maximum(np.diff(ends, prepend=-1) - ngram, 0)
    if not counts.any():
        return np.zeros(0, np.uint64), counts

    shingles = _combined(words.hashes, ngram)
    if near.fold_numbers:  # but not where they are the content, as in a table
        is_number = words.are_numbers()
        is_prose = _in_windows(is_number | is_unknown, ngram) <= ngram // 2
        shingles[is_prose] = _combined(np.where(is_number, _ANY_NUMBER, words.hashes), ngram)[is_prose]
    # What is mostly [UNK] may be any text, so it matches nothing.
    unknown = np.flatnonzero(_in_windows(is_unknown, ngram) > ngram // 2)
    documents = np.searchsorted(ends, unknown)
    shingles[unknown] = hash64(salts[documents], ends[documents] - unknown)
    return shingles[_in_windows(is_end, ngram) == 0], counts
