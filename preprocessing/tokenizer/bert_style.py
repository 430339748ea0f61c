"""Tokenizers with BERT's normalization and its words, which end at every space and punctuation mark.

WordPiece marks the tokens that continue a word. BPE and Unigram mark those that start one, as SentencePiece does.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from bertforge.files.outputs import write_text
from bertforge.preprocessing.tokenizer import bulk
from bertforge.preprocessing.tokenizer.arrays.trie import Trie
from bertforge.preprocessing.tokenizer.arrays.words import Words, bert_words
from bertforge.preprocessing.tokenizer.bulk import encode_each, without_added_tokens
from bertforge.preprocessing.tokenizer.encoding import PLAIN_CLASS, SPECIAL_TOKENS, Tokenizer
from bertforge.preprocessing.tokenizer.template import bert_processing, bert_template
from bertforge.preprocessing.tokenizer.unspaced import HAN, LONGEST_WORD, segmenter

CONTINUATION, WORD_START = "##", "▁"


def _pre_tokenizer(model: Any, segments: bool) -> Any:
    steps = [pre_tokenizers.BertPreTokenizer()]
    if segments:
        steps.append(segmenter())
    if not isinstance(model, models.WordPiece):
        steps.append(pre_tokenizers.Metaspace())
    return pre_tokenizers.Sequence(steps) if len(steps) > 1 else steps[0]


def has_pre_tokenizer(backend: tokenizers.Tokenizer, segments: bool) -> bool:
    own, wanted = backend.pre_tokenizer, _pre_tokenizer(backend.model, segments)
    return own is not None and own.__getstate__() == wanted.__getstate__()


def assemble(
    model: Any, lowercase: bool, strip_accents: bool | None = None, segments: bool = False
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = _pre_tokenizer(model, segments)
    return backend


def normalization_of(backend: tokenizers.Tokenizer) -> dict[str, bool]:
    """Under the names of tokenizer_config.json."""
    normalizer = backend.normalizer
    return {
        "do_lower_case": normalizer.lowercase,
        "strip_accents": normalizer.lowercase if normalizer.strip_accents is None else normalizer.strip_accents,
        "tokenize_chinese_chars": normalizer.handle_chinese_chars,
    }


def wordpiece(tokens: Sequence[str]) -> models.WordPiece:
    return models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token=SPECIAL_TOKENS["unk"])


def _may_find_added_token(backend: tokenizers.Tokenizer, texts: pa.Array) -> bool:
    added = backend.get_added_tokens_decoder().values()
    sought = [token for token in added if not (token.special and backend.encode_special_tokens)]
    if len(sought) > bulk.MOST_SOUGHT or any(token.normalized for token in sought):
        return True
    pattern = "|".join(re.escape(token.content) for token in sought)
    return bool(sought) and bool(bulk.matches(texts, pattern).any())


class BertStyleTokenizer(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, *settings: Any) -> None:
        super().__init__(backend, *settings)
        self.is_wordpiece = isinstance(backend.model, models.WordPiece)
        self.segments = has_pre_tokenizer(backend, segments=True)
        self.longest_word: int | None = backend.model.max_input_chars_per_word if self.is_wordpiece else None
        self.normalization = normalization_of(backend)
        backend.decoder = decoders.WordPiece() if self.is_wordpiece else decoders.Metaspace()
        if self.template == bert_template(self.cls, self.sep):  # however a file said so
            backend.post_processor = bert_processing(backend, self.names)

    @cached_property
    def _own_rules(self) -> dict[str, Any]:
        """How its words and rows differ from BERT's. BertTokenizer could not follow any of this."""
        rules: dict[str, Any] = {"segments": True} if self.segments else {}
        if self.longest_word not in (None, LONGEST_WORD):
            rules["longest_word"] = self.longest_word
        if self.template != bert_template(self.cls, self.sep):
            rules["template"] = self.template
        return rules

    def _identity(self) -> list[Any]:
        parts: list[Any] = [self.tokens, self.normalization]
        if not self.is_wordpiece:
            parts.append(json.loads(self.backend.to_str(), parse_float=lambda text: round(float(text), 5))["model"])
        if self._own_rules or self.names != SPECIAL_TOKENS:
            parts += [self._own_rules, self.names]
        return parts

    @cached_property
    def starts_word(self) -> np.ndarray:
        if self.is_wordpiece:
            return np.array([not token.startswith(CONTINUATION) for token in self.tokens])
        return np.array([token.startswith(WORD_START) for token in self.tokens]) | ~self.is_ordinary

    @cached_property
    def han_characters(self) -> np.ndarray:
        """By id: the code point of a token that is one Han character, else 0."""
        han = re.compile(f"{WORD_START}?[{HAN}]")
        return np.array([ord(token[-1]) if han.fullmatch(token) else 0 for token in self.tokens], np.uint32)

    @property
    def _apart(self) -> str:
        """Some of the characters that are always words of their own, for a regular expression's brackets."""
        return "!-/:-@\\[-`{-~" + (HAN if self.normalization["tokenize_chinese_chars"] else "")

    def _words(self, texts: pa.Array) -> Words:
        """Does cheaply a part of what the tokenizer would do, so that "Word," and "word." share their "word"."""
        texts = pc.ascii_lower(texts) if self.normalization["do_lower_case"] else texts
        return bert_words(texts, self.normalization["tokenize_chinese_chars"])

    @cached_property
    def _word_cutter(self) -> Any:
        return _pre_tokenizer(wordpiece([]), self.segments)  # whatever the kind, with no mark at a word's start

    def words_of(self, text: str) -> list[str]:
        return [word for word, _ in self._word_cutter.pre_tokenize_str(self.backend.normalizer.normalize_str(text))]

    def count_words(self, texts: pa.Array) -> Iterator[tuple[str, int]]:
        for part, count in self._words(texts).counted():
            is_plain = part.isascii() and part.isalnum() and len(part) <= LONGEST_WORD
            for word in [part] if is_plain else self.words_of(part):
                yield word, count

    def overlong_words(self, texts: pa.Array) -> list[str]:
        """The words that are unknown for their length alone."""
        if not (longest := self.longest_word):
            return []
        # Stripping accents makes three letters of a Korean syllable. Arrow repeats nothing more than 1,000 times.
        run = f"[^ {self._apart}]{{{min(longest // 3, 1000)}}}"
        suspects = texts.filter(pc.match_substring_regex(texts, run)).to_pylist()
        return [word for text in suspects for word in self.words_of(text) if len(word) > longest]

    @cached_property
    def _bare_backend(self) -> tokenizers.Tokenizer:
        return without_added_tokens(self.backend)

    @cached_property
    def _corpus_backend(self) -> tokenizers.Tokenizer:
        """Only BERT's five special tokens are text. Any others, such as [E1], were put in the corpus on purpose."""
        backend, added = without_added_tokens(self.backend), self.added_tokens
        if not self.backend.encode_special_tokens:
            for token in added:
                token.special = token.content in self.names.values()
        backend.add_tokens(added)
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _trie(self) -> Trie:
        model, vocabulary = self.backend.model, self.backend.get_vocab(with_added_tokens=False)
        return Trie(vocabulary, model.continuing_subword_prefix, vocabulary.get(model.unk_token, self.unk))

    def _encode_plain(self, words: pa.Array) -> bulk.Encoded:
        """Of ASCII letters and digits, in the right case already, and too short to be cut or refused."""
        if self.is_wordpiece and len(words) >= bulk.FEWEST_IN_ARRAYS:
            return self._trie.encode(words, self.dtype)
        if not self.is_wordpiece:
            words = pc.utf8_replace_slice(words, 0, 0, WORD_START)
        return bulk.encode_in_model(words, str, self.backend.model, self.dtype)

    def _encode_words(self, words: pa.Array) -> bulk.Encoded:
        longest = LONGEST_WORD if self.longest_word is None else min(self.longest_word, LONGEST_WORD)
        is_plain = pc.ascii_is_alnum(words).to_numpy(zero_copy_only=False)
        is_plain &= np.diff(bulk.bytes_of(words)[1]) <= longest
        others = bulk.encode_in_lines(words.filter(~is_plain), self._bare_backend, self.dtype)
        return bulk.interleaved(is_plain, self._encode_plain(words.filter(is_plain)), others)

    def _encode(self, texts: pa.Array, backend: tokenizers.Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        """Only an added token can span a space or a punctuation mark, so each distinct word is tokenized once."""
        if _may_find_added_token(backend, texts):
            return encode_each(texts, backend, self.dtype)
        words = self._words(texts)
        return words.spread(*self._encode_words(words.distinct))

    def decode(self, ids: Sequence[int]) -> str:
        spelt = ((self.tokens[index], self.starts_word[index]) for index in ids)
        if self.is_wordpiece:
            parts = (f" {token}" if starts else token.removeprefix(CONTINUATION) for token, starts in spelt)
        else:
            parts = ((" " if starts else "") + token.removeprefix(WORD_START) for token, starts in spelt)
        return "".join(parts).strip()

    def _write_vocabulary(self, folder: Path) -> dict[str, Any]:
        if not self.is_wordpiece or self._own_rules:
            return {"tokenizer_class": PLAIN_CLASS, **self.normalization}
        write_text(folder / "vocab.txt", "".join(f"{token}\n" for token in self.tokens))
        return {"tokenizer_class": "BertTokenizer", **self.normalization}
