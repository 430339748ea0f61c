"""Finding the words among byte-level or SentencePiece tokens, from the text that they spell.

The words are BERT's: runs of letters and digits, single punctuation marks, and Chinese words. The ids cannot tell them:
a token after a bracket or a line break has no space in front, and nor has any token in a Chinese clause.
"""

import re
import unicodedata
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from bertforge.preprocessing.corpus import languages
from bertforge.preprocessing.ragged import look_up, offsets_of, take_ranges
from bertforge.preprocessing.tokenizer.unspaced import HAN, SCRIPTS
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

# A character that is _ALONE opens a word, and so does the one after it.
_ALONE, _SPACE, _LETTER, _KATAKANA, _MARK, _HAN, _UNCLEAR, _UNSEEN = range(8)
_HAN_PATTERN, _KATAKANA_PATTERN = re.compile(f"[{HAN}]"), re.compile("[\u30a1-\u30fa\u30fc-\u30ff]")
_UNSPACED_PATTERN = re.compile(f"[{SCRIPTS}\u3041-\u309f]")  # with no dictionary, each whole token is a word
_JOINERS = "\u200c\u200d"


@cache
def _class_of(character: str) -> int:
    if character == " ":
        return _SPACE
    if unicodedata.category(character)[0] == "M" or character in _JOINERS:
        return _MARK
    if _HAN_PATTERN.match(character):
        return _HAN
    if _KATAKANA_PATTERN.match(character):
        return _KATAKANA
    return _LETTER if character.isalnum() and not _UNSPACED_PATTERN.match(character) else _ALONE


def _classes(characters: np.ndarray) -> np.ndarray:
    seen = np.zeros(characters.max(initial=0) + 1, bool)
    seen[characters] = True
    table = np.zeros(len(seen), np.uint8)
    table[seen] = [_class_of(chr(code)) for code in np.flatnonzero(seen).tolist()]
    return table[characters]


class _Edges(NamedTuple):
    """By id or by token: the classes of its first character and of its last."""

    first: np.ndarray
    last: np.ndarray


@lru_cache(maxsize=1)
def _edges_by_id(tokenizer: WholeTextTokenizer) -> _Edges:
    """Filled in as the ids are met: all of XLM-R's would take half a second."""
    return _Edges(*np.full((2, len(tokenizer)), _UNSEEN, np.uint8))


def _edges(ids: np.ndarray, tokenizer: WholeTextTokenizer) -> _Edges:
    """Those of a token with Han, or with a part of a character, are _UNCLEAR."""
    first, last = _edges_by_id(tokenizer)
    for index in np.flatnonzero(np.bincount(ids[look_up(first, ids) == _UNSEEN])).tolist():
        text = tokenizer.spellings[index].decode(errors="replace")
        is_clear = text and not ("\ufffd" in text or _HAN_PATTERN.search(text))
        last[index], first[index] = (_class_of(text[-1]), _class_of(text[0])) if is_clear else (_UNCLEAR, _UNCLEAR)
    return _Edges(look_up(first, ids), look_up(last, ids))


def _read_out(
    ids: np.ndarray, document_bounds: np.ndarray, language: str, tokenizer: WholeTextTokenizer
) -> tuple[_Edges, np.ndarray]:
    """From the text that they spell: the tokens' edges, and which start inside a character or a Chinese word."""
    spelt, spelt_offsets = tokenizer.spelling_table
    sizes = spelt_offsets[1:][ids] - spelt_offsets[ids]
    data, firsts = take_ranges(spelt, spelt_offsets[ids], sizes), offsets_of(sizes)
    opens_character = data & 0xC0 != 0x80
    places = offsets_of(opens_character)[firsts]  # of the tokens, in characters
    characters = np.frombuffer(data.tobytes().decode().encode("utf-32-le"), np.uint32)
    classes = np.append(_classes(characters), np.uint8(_ALONE))
    is_inside = ~opens_character[firsts[:-1]]
    if languages.has_chinese_words(language):
        in_word, han = np.zeros(len(classes), bool), np.flatnonzero(classes == _HAN)
        in_word[languages.word_continuations(han, characters[han], places[document_bounds])] = True
        is_inside |= in_word[places[:-1]]
    return _Edges(classes[places[:-1]], classes[places[1:] - 1]), is_inside


def word_starts(
    ids: np.ndarray, document_bounds: np.ndarray, language: str, tokenizer: WholeTextTokenizer
) -> np.ndarray:
    """By token. `ids` are whole documents, and so spell whole characters."""
    first, last = _edges(ids, tokenizer)
    continues, is_read = np.zeros(len(ids), bool), first == _UNCLEAR
    # Only the unclear tokens are spelt out, each run of them with a clear one on either side.
    is_read[1:] |= first[:-1] == _UNCLEAR
    is_read[:-1] |= first[1:] == _UNCLEAR
    if len(read := np.flatnonzero(is_read)):
        try:
            edges, continues[read] = _read_out(ids[read], np.searchsorted(read, document_bounds), language, tokenizer)
        except UnicodeDecodeError:  # the vocabulary lacks a byte, of which the report warns
            return tokenizer.starts_word[ids] | np.isin(np.arange(len(ids)), document_bounds)
        first[read], last[read] = edges

    own, before = first[1:], last[:-1]
    continues[1:] |= (own == _MARK) | ((own == _KATAKANA) & (before == _KATAKANA))
    continues[1:] |= (own == _LETTER) & ((before == _LETTER) | (before == _MARK))
    # A space that is a token of its own belongs to the next word, like the space at the front of a token.
    spaces = np.flatnonzero((before == _SPACE) & (own != _SPACE))
    spelt_offsets = tokenizer.spelling_table[1]
    continues[spaces[spelt_offsets[1:][ids[spaces]] - spelt_offsets[ids[spaces]] == 1] + 1] = True

    is_special = ~look_up(tokenizer.is_ordinary, ids)
    starts = ~continues | is_special
    starts[1:] |= is_special[:-1]
    starts[document_bounds[document_bounds < len(ids)]] = True
    return starts
