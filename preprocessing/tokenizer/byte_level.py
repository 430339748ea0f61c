"""Byte-level BPE, as in RoBERTa and ModernBERT. Each byte is written as one printable letter, so nothing is unknown."""

import codecs
import json
import re
import string
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from bertforge.preprocessing.ragged import look_up
from bertforge.preprocessing.tokenizer import bulk
from bertforge.preprocessing.tokenizer.arrays import merges
from bertforge.preprocessing.tokenizer.arrays.words import TYPESET_MARKS, Words, between, places_of, spaced_bounds
from bertforge.preprocessing.tokenizer.encoding import SPECIAL_TOKENS, Tokenizer, listed_steps, state_of, steps_of
from bertforge.preprocessing.tokenizer.template import one_segment_processing
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

# GPT-2's table: a printable byte stands for itself, and the others take the code points from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), start=256))
_LETTER_OF = {byte: letter for letter, byte in _BYTE_OF.items()}
_LETTERS = "".join(map(chr, range(256))).translate(_LETTER_OF)
_IS_ALPHANUMERIC = np.array([bytes([byte]).isalnum() for byte in range(256)])
# Letters in every version of Unicode, which no normalizer changes, and the marks that stand between their clauses.
_COMMON_HAN, _CHINESE_MARKS = "\u4e00-\u9fa5", "，。！？；：、“”‘’《》「」『』（）…"
_LATIN_GREEK_CYRILLIC = (*range(0x180), *range(0x386, 0x3CF), *range(0x400, 0x460))
_ALPHABETS = "".join(filter(str.isalpha, map(chr, _LATIN_GREEK_CYRILLIC)))
_UNUSUAL_SETTINGS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")


def assemble(model: models.BPE, lowercase: bool, strip_accents: bool) -> tokenizers.Tokenizer:
    """With the steps, the special tokens and the template of ModernBERT's. `model` must have those tokens."""
    backend = tokenizers.Tokenizer(model)
    steps = [normalizers.NFD(), normalizers.StripAccents()] * strip_accents + [normalizers.Lowercase()] * lowercase
    backend.normalizer = normalizers.Sequence([*steps, normalizers.NFC()]) if steps else normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    # [MASK] stands for a token with its space, so it takes in the space that a person types before it.
    special = [AddedToken(token, lstrip=role == "mask", normalized=False) for role, token in SPECIAL_TOKENS.items()]
    backend.add_special_tokens(special)
    backend.post_processor = one_segment_processing(backend, SPECIAL_TOKENS["cls"], SPECIAL_TOKENS["sep"], 1)
    return backend


class ByteLevelTokenizer(WholeTextTokenizer):
    def spelling(self, token: str) -> bytes:
        return token.translate(_BYTE_OF).encode("latin-1", "replace")

    def as_token(self, text: str) -> str:
        return codecs.charmap_decode(text.encode(), "strict", _LETTERS)[0]

    @property
    def missing_bytes(self) -> list[int]:
        """Those that it drops from a text, as a vocabulary that was trained without the whole alphabet does."""
        # UTF-8 has no other first bytes, save those of planes with no letters.
        possible = [byte for byte in range(0xF1) if byte not in (0xC0, 0xC1)]
        return [byte for byte in possible if self.backend.token_to_id(chr(byte).translate(_LETTER_OF)) is None]

    @cached_property
    def _gpt2_step(self) -> dict[str, Any]:
        """The pre-tokenizer, if it is GPT-2's and nothing else."""
        first, *others = steps_of(self.backend.pre_tokenizer)
        return first if not others and first.get("use_regex") else {}

    def _own_spaces(self) -> bytes:
        if not (self._gpt2_step and self._has_local_normalizer()):
            return b""
        return b" " if self._gpt2_step["add_prefix_space"] else b" \n"  # it would put a space before a line break

    def _parting(self, marks: str) -> str:
        """Those of the punctuation marks that are sure to be parted from a letter or a digit beside them."""
        if not self._spaces or self._gpt2_step["add_prefix_space"]:
            return ""
        taken = "_" + "".join(self._added_spellings)
        return "".join(mark for mark in marks if mark not in taken and self.normalize(mark) == mark)

    @cached_property
    def _is_parting(self) -> np.ndarray:
        """By byte."""
        # An added token ends the text before it, so a line break there would join the white space before it.
        has_added_word = any(text[:1].isalnum() for text in self._added_spellings)
        marks = self._parting(string.punctuation + "\n" * (not has_added_word))
        return np.isin(np.arange(256), list(marks.encode()))

    @cached_property
    def _apart(self) -> tuple[str, str] | None:
        marks = self._parting(_CHINESE_MARKS)
        has_added_han = re.search(f"[{_COMMON_HAN}]", "".join(self._added_spellings))
        return (_COMMON_HAN, marks) if marks and not has_added_han else None

    def _bounds(self, data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Chinese has no spaces, and is cut into clauses."""
        return spaced_bounds(data, offsets, self._spaces, self._apart)

    @cached_property
    def _plain_pattern(self) -> str:
        letters, digits, marks = map(self._unchanged, (_ALPHABETS, string.digits, string.punctuation))
        space = " " if self._gpt2_step["add_prefix_space"] else " ?"
        return f"{space}(?:[{letters}{_COMMON_HAN}]+|[{digits}]+|[{marks}]+)"

    @cached_property
    def _merges(self) -> merges.Merges | None:
        model = state_of(self.backend.model)
        if model["type"] != "BPE" or any(map(model.get, _UNUSUAL_SETTINGS)) or self.missing_bytes:
            return None
        fits = max(len(self), len(model["merges"])) <= merges.MOST_IDS
        return merges.Merges(model["vocab"], model["merges"], _LETTERS) if fits else None

    def _encode_plain(self, words: pa.Array) -> bulk.Encoded:
        if len(words) < bulk.FEWEST_IN_ARRAYS or not self._merges:
            return super()._encode_plain(words)
        is_short = np.diff(bulk.bytes_of(words)[1]) <= merges.LONGEST
        short = self._merges.encode(*bulk.bytes_of(words.filter(is_short)), self.dtype)
        return bulk.interleaved(is_short, short, super()._encode_plain(words.filter(~is_short)))

    def _encode_words(self, words: pa.Array, backend: tokenizers.Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        """They are cut once more, so that "word," and "(word" share their "word"."""
        data, offsets = bulk.bytes_of(words)
        is_bound = np.zeros(len(data) + 1, bool)
        is_alphanumeric, is_mark = look_up(_IS_ALPHANUMERIC, data), look_up(self._is_parting, data)
        typeset = places_of(self._parting(TYPESET_MARKS), data)
        is_mark[typeset] = is_mark[typeset + 2] = True
        is_bound[1:-1] = is_alphanumeric[:-1] & is_mark[1:]
        is_bound[1:-1] |= is_mark[:-1] & is_alphanumeric[1:] & (data[:-1] != ord("'"))  # as in "it's"
        is_bound[offsets] = False
        is_bound[:-1] |= is_bound[1:] & (data == ord("\n"))  # the last line break before a word stands alone
        is_bound[offsets] = True
        bounds = np.flatnonzero(is_bound)
        shorter = Words(data, between(bounds), offsets)
        return shorter.spread(*super()._encode_words(shorter.distinct, backend))

    @cached_property
    def _corpus_backend(self) -> tokenizers.Tokenizer:
        return self._with_special_tokens_as_text()

    def with_prefix_space(self) -> Tokenizer:
        pipeline = json.loads(self.backend.to_str())
        framing = pipeline["post_processor"]  # which leaves the added space out of a token's span
        for step in (*listed_steps(pipeline["pre_tokenizer"]), *framing.get("processors", [framing])):
            if "add_prefix_space" in step:
                step["add_prefix_space"] = True
        backend, settings = tokenizers.Tokenizer.from_str(json.dumps(pipeline)), {"add_prefix_space": True}
        return type(self)(backend, self.names, self.backend.encode_special_tokens, self.class_settings | settings)
