"""What byte-level BPE and SentencePiece share: their tokens spell the text as it stands, with its spaces.

A word's ids depend on the white space before it. So text is cut only where a word ends and white space begins, and
only if the tokenizer's steps are known to treat the two sides alone. Any other tokenizer runs on whole texts.
"""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers
from tokenizers import AddedToken

from bertforge.preprocessing.ragged import insert_lists, offsets_of
from bertforge.preprocessing.tokenizer import bulk
from bertforge.preprocessing.tokenizer.arrays.words import Words, between, spaced_bounds
from bertforge.preprocessing.tokenizer.encoding import (
    PLAIN_CLASS,
    Tokenizer,
    state_of,
    steps_of,
)
from bertforge.preprocessing.tokenizer.unspaced import LONGEST_WORD

# No character's result depends on what lies beyond a space.
_LOCAL_NORMALIZERS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")
_WORD_THEN_SPACE = re.compile(r"\S\s")


def _reaches_across_words(token: AddedToken) -> bool:
    looks_back = token.single_word and token.content[0].isspace()
    return token.rstrip or looks_back or bool(_WORD_THEN_SPACE.search(token.content))


class WholeTextTokenizer(Tokenizer):
    _UNUSED = re.compile(r"\[unused\d+\]|<unused\d+>|madeupword\d+|<\|endoftext\|>")

    def __init__(self, backend: tokenizers.Tokenizer, *settings: Any) -> None:
        super().__init__(backend, *settings)
        normalized = self.normalize("Aé")
        self.normalization = {
            "do_lower_case": "a" in normalized,
            "strip_accents": normalized.isascii(),
            "tokenize_chinese_chars": False,
        }

    def normalize(self, text: str) -> str:
        return text if self.backend.normalizer is None else self.backend.normalizer.normalize_str(text)

    def _identity(self) -> list[Any]:
        model = state_of(self.backend.model)
        # JSON may change a score's last digit.
        scores = [score for _, score in model["vocab"]] if model["type"] == "Unigram" else []
        rules = [model.get("merges"), hashlib.sha256(np.array(scores, np.float32).data).hexdigest()]
        return [self.tokens, rules, steps_of(self.backend.normalizer), self.names, self.template[:3]]

    @abstractmethod
    def spelling(self, token: str) -> bytes:
        """The UTF-8 that one of the model's tokens stands for, which may be a part of a character's."""

    @abstractmethod
    def as_token(self, text: str) -> str:
        """How the model would write a token that stands for this normalized text."""

    def ids_in_model(self, word: str) -> list[int]:
        """Of a word that is already written as a token."""
        return [token.id for token in self.backend.model.tokenize(word)]

    @cached_property
    def spellings(self) -> list[bytes]:
        """By id."""
        spellings = list(map(self.spelling, self.tokens))
        for index, token in self.backend.get_added_tokens_decoder().items():
            spellings[index] = token.content.encode()
        return spellings

    @cached_property
    def spelling_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The spellings end to end, and their offsets."""
        sizes = np.fromiter(map(len, self.spellings), np.int64)
        return np.frombuffer(b"".join(self.spellings), np.uint8), offsets_of(sizes)

    @cached_property
    def starts_word(self) -> np.ndarray:
        """Those with white space in front. Whether any other does depends on the token before it."""
        return np.array([spelling[:1].isspace() for spelling in self.spellings]) | ~self.is_ordinary

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.spellings[index] for index in ids).decode(errors="replace").strip()

    def _write_vocabulary(self, folder: Path) -> dict[str, Any]:
        return {"tokenizer_class": PLAIN_CLASS} | self.class_settings

    def _with_special_tokens_as_text(self) -> tokenizers.Tokenizer:
        backend = bulk.without_added_tokens(self.backend)
        backend.add_tokens(self.added_tokens)
        backend.encode_special_tokens = True
        return backend

    @abstractmethod
    def _own_spaces(self) -> bytes:
        """The white space before which the normalizer and the pre-tokenizer let a word be cut off."""

    def _has_local_normalizer(self, *others: str) -> bool:
        return all(step["type"] in (*_LOCAL_NORMALIZERS, *others) for step in steps_of(self.backend.normalizer))

    @cached_property
    def _spaces(self) -> bytes:
        return b"" if any(map(_reaches_across_words, self.added_tokens)) else self._own_spaces()

    def _bounds(self, data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Of the texts' parts that can be tokenized alone."""
        return spaced_bounds(data, offsets, self._spaces)

    def _unchanged(self, characters: str) -> str:
        """Those that the normalizer leaves as they are, for a regular expression's brackets."""
        return "".join(re.escape(one) for one in characters if self.normalize(one) == one) or "\U0010fffe"

    @property
    @abstractmethod
    def _plain_pattern(self) -> str | None:
        """Of the words that reach the model as they are, written `as_token`, unless they hold an added token."""

    @cached_property
    def _added_spellings(self) -> set[str]:
        return {text for token in self.added_tokens for text in (token.content, self.normalize(token.content))}

    def _encode_plain(self, words: pa.Array) -> bulk.Encoded:
        return bulk.encode_in_model(words, self.as_token, self.backend.model, self.dtype)

    def _encode_words(self, words: pa.Array, backend: tokenizers.Tokenizer) -> bulk.Encoded:
        if not self._spaces:
            return bulk.encode_each(words, backend, self.dtype)
        if not self._plain_pattern or len(self._added_spellings) > bulk.MOST_SOUGHT:
            return bulk.encode_in_lines(words, backend, self.dtype)
        has_added = bulk.matches(words, "|".join(map(re.escape, self._added_spellings)))
        is_plain = bulk.matches(words, f"^(?:{self._plain_pattern})$") & ~has_added
        plain = self._encode_plain(words.filter(is_plain))
        return bulk.interleaved(is_plain, plain, bulk.encode_in_lines(words.filter(~is_plain), backend, self.dtype))

    def words_of(self, text: str) -> list[str]:
        return [word for word, _ in self.backend.pre_tokenizer.pre_tokenize_str(self.normalize(text))]

    def count_words(self, texts: pa.Array) -> Iterator[tuple[str, int]]:
        data, offsets = bulk.bytes_of(texts)
        bounds = spaced_bounds(data, offsets, self._spaces)
        for part, count in Words(data, between(bounds), offsets).counted():
            for word in self.words_of(part):
                # A trainer takes time with the square of a word's length.
                yield from ((word[at : at + LONGEST_WORD], count) for at in range(0, len(word), LONGEST_WORD))

    def _encode(self, texts: pa.Array, backend: tokenizers.Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        data, offsets = bulk.bytes_of(texts)
        bounds = self._bounds(data, offsets)
        words = Words(data, between(bounds), offsets)
        return words.spread(*self._encode_words(words.distinct, backend))

    def encode_sentences(self, sentences: pa.Array, first_sentences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of whole documents, as `encode_corpus` gives them, and where each sentence starts among them.

        Document i is the sentences from first_sentences[i] to first_sentences[i + 1].
        """
        data, offsets = bulk.bytes_of(sentences)
        bounds = self._bounds(data, offsets[first_sentences])
        holders = np.searchsorted(bounds, offsets, side="right") - 1
        inner = np.flatnonzero(bounds[holders] != offsets)  # the sentences that start within a part
        spanning, counts = np.unique(holders[inner], return_counts=True)
        words = Words(data, between(bounds, without=spanning), offsets)
        ids, lengths = words.spread(*self._encode_words(words.distinct, self._corpus_backend))
        starts = offsets_of(lengths)
        if not len(inner):
            return ids, starts

        parts, marks = bulk.texts_at(data, bounds).take(spanning), offsets[inner] - bounds[holders[inner]]
        more_ids, more_lengths, before = bulk.encode_with_marks(parts, counts, marks, self._corpus_backend, self.dtype)
        ids = insert_lists(ids, starts[inner[offsets_of(counts)[:-1]]], more_ids, more_lengths)
        starts += offsets_of(more_lengths)[np.searchsorted(spanning, holders)]
        starts[inner] += before
        return ids, starts
