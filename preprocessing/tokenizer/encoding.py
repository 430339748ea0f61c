"""A tokenizer: running it in bulk, and saving it.

WordPiece, BPE and Unigram all take BERT's normalization and its words. WordPiece marks the tokens that continue a word,
and the other two, as SentencePiece does, those that start one.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from bertforge.files.outputs import write_json, write_text
from bertforge.preprocessing.ragged import offsets_of, take_ranges

SPECIAL_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
CONTINUATION, WORD_START = "##", "▁"
_UNUSED = re.compile(r"\[unused\d+\]")
_HAN = "\u3400-\u4dbf\u4e00-\u9fff"


def assemble(model: Any, lowercase: bool, strip_accents: bool | None = None) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizer_for(model)
    return backend


def pre_tokenizer_for(model: Any) -> Any:
    words = pre_tokenizers.BertPreTokenizer()
    if isinstance(model, models.WordPiece):
        return words
    return pre_tokenizers.Sequence([words, pre_tokenizers.Metaspace()])


def wordpiece(tokens: Sequence[str]) -> models.WordPiece:
    return models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token=SPECIAL_TOKENS["unk"])


class Words:
    """Texts cut at spaces, with each distinct word held once."""

    def __init__(self, texts: pa.Array) -> None:
        words = pc.split_pattern(texts, " ")
        coded = words.values.dictionary_encode()
        self.distinct, self.which, self._offsets = coded.dictionary, coded.indices.to_numpy(), words.offsets.to_numpy()

    def spread(self, ids: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the distinct words' ids and lengths to the texts'."""
        own_lengths = lengths[self.which]
        ids = take_ranges(ids, offsets_of(lengths)[self.which], own_lengths)
        return ids, np.diff(offsets_of(own_lengths)[self._offsets])


class Placed(NamedTuple):
    """A text's tokens, with where each lies in it."""

    ids: np.ndarray
    spans: np.ndarray  # [tokens, 2], in characters
    words: np.ndarray  # the number of the word that each is part of


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.pad, self.unk, self.cls, self.sep, self.mask = map(backend.token_to_id, SPECIAL_TOKENS.values())
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens(list(SPECIAL_TOKENS.values()))
        backend.encode_special_tokens = True  # a "[SEP]" in the text is text
        self.is_wordpiece = isinstance(backend.model, models.WordPiece)
        backend.decoder = decoders.WordPiece() if self.is_wordpiece else decoders.Metaspace()
        backend.post_processor = processors.BertProcessing(("[SEP]", self.sep), ("[CLS]", self.cls))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.backend,)  # the backend's own pickle forgets `encode_special_tokens`

    @cached_property
    def tokens(self) -> list[str]:
        by_id = {index: token for token, index in self.backend.get_vocab().items()}
        # A vocab.txt that repeats a line leaves an id with no token.
        return [by_id.get(index, f"[unused{index:09}]") for index in range(max(by_id) + 1)]

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def normalization(self) -> dict[str, bool]:
        normalizer = self.backend.normalizer
        strip_accents = normalizer.lowercase if normalizer.strip_accents is None else normalizer.strip_accents
        return {
            "do_lower_case": normalizer.lowercase,
            "strip_accents": strip_accents,
            "tokenize_chinese_chars": normalizer.handle_chinese_chars,
        }

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give the same ids, whichever files they came from."""
        parts: list[Any] = [self.tokens, self.normalization]
        if not self.is_wordpiece:
            parts.append(json.loads(self.backend.to_str(), parse_float=lambda text: round(float(text), 5))["model"])
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @cached_property
    def is_ordinary(self) -> np.ndarray:
        """By id: false for special and unused tokens."""
        ordinary = np.array([not _UNUSED.fullmatch(token) for token in self.tokens])
        ordinary[[index for index, token in self.backend.get_added_tokens_decoder().items() if token.special]] = False
        return ordinary

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self.is_ordinary)

    @cached_property
    def starts_word(self) -> np.ndarray:
        """By id: false for the tokens that continue a word."""
        if self.is_wordpiece:
            return np.array([not token.startswith(CONTINUATION) for token in self.tokens])
        return np.array([token.startswith(WORD_START) for token in self.tokens]) | ~self.is_ordinary

    @cached_property
    def han_characters(self) -> np.ndarray:
        """By id: the code point of a token that is one Han character, else 0."""
        han = re.compile(f"{WORD_START}?[{_HAN}]")
        return np.array([ord(token[-1]) if han.fullmatch(token) else 0 for token in self.tokens], np.uint32)

    @property
    def dtype(self) -> type[np.unsignedinteger]:
        return np.uint16 if len(self) <= 1 << 16 else np.uint32

    def spaced(self, words: pa.Array) -> pa.Array:
        """Does cheaply a part of what the tokenizer would do, so that "Word," and "word." share their "word"."""
        apart = "!-/:-@\\[-`{-~" + (_HAN if self.normalization["tokenize_chinese_chars"] else "")
        words = pc.ascii_lower(words) if self.normalization["do_lower_case"] else words
        return pc.replace_substring_regex(words, f"[{apart}]", r" \0 ")

    def _encode_each(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        rows: list[list[int]] = []
        for start in range(0, len(texts), 1 << 12):  # an Encoding is far larger than its ids
            part = texts[start : start + (1 << 12)].to_pylist()
            rows += (encoding.ids for encoding in self.backend.encode_batch_fast(part, add_special_tokens=False))
        return np.fromiter(itertools.chain.from_iterable(rows), self.dtype), np.fromiter(map(len, rows), np.int64)

    def _encode_words(self, words: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """A call costs more than a word, so plain words go in long lines, whose ids show where each word starts."""
        is_plain = pc.ascii_is_alnum(words).to_numpy(zero_copy_only=False)
        plain = words.filter(is_plain).to_pylist()
        lines = [" ".join(plain[at : at + 256]) for at in range(0, len(plain), 256)]
        ids, _ = self._encode_each(pa.array(lines, words.type))
        starts = np.flatnonzero(self.starts_word[ids])
        if len(starts) != len(plain):  # an unknown letter within a word, under BPE or Unigram
            return self._encode_each(words)
        other_ids, other_lengths = self._encode_each(words.filter(~is_plain))
        lengths = np.append(np.diff(starts, append=len(ids)), other_lengths)
        places = np.where(is_plain, np.cumsum(is_plain), len(plain) + np.cumsum(~is_plain)) - 1
        return take_ranges(np.append(ids, other_ids), offsets_of(lengths)[places], lengths[places]), lengths[places]

    def encode(self, texts: Sequence[str] | pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """All the texts' ids end to end, with no [CLS] or [SEP], and each text's length.

        No token spans a space or a punctuation mark, so each distinct word is tokenized only once.
        """
        array = texts if isinstance(texts, pa.Array) else pa.array(texts, pa.large_string())
        if not all(token.special for token in self.backend.get_added_tokens_decoder().values()):
            return self._encode_each(array)  # but an added token may
        words = Words(array)
        parts = Words(self.spaced(words.distinct))
        return words.spread(*parts.spread(*self._encode_words(parts.distinct)))

    def encode_with_places(self, texts: Sequence[str]) -> Iterator[Placed]:
        for start in range(0, len(texts), 256):
            for one in self.backend.encode_batch(texts[start : start + 256], add_special_tokens=False):
                spans = np.array(one.offsets, np.int32).reshape(-1, 2)
                yield Placed(np.array(one.ids, self.dtype), spans, np.array(one.word_ids, np.int32))

    def decode(self, ids: Sequence[int]) -> str:
        spelt = ((self.tokens[index], self.starts_word[index]) for index in ids)
        if self.is_wordpiece:
            parts = (f" {token}" if starts else token.removeprefix(CONTINUATION) for token, starts in spelt)
        else:
            parts = ((" " if starts else "") + token.removeprefix(WORD_START) for token, starts in spelt)
        return "".join(parts).strip()

    def save(self, folder: Path, longest: int | None = None) -> None:
        """Writes the files that `transformers.AutoTokenizer` reads."""
        folder.mkdir(parents=True, exist_ok=True)
        config: dict[str, Any] = {"tokenizer_class": "BertTokenizer", **self.normalization}
        if self.is_wordpiece:
            write_text(folder / "vocab.txt", "".join(f"{token}\n" for token in self.tokens))
        else:
            inputs = ["input_ids", "token_type_ids", "attention_mask"]
            config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
        config |= {f"{role}_token": token for role, token in SPECIAL_TOKENS.items()}
        if longest:
            config["model_max_length"] = longest
        write_text(folder / "tokenizer.json", self.backend.to_str())
        write_json(folder / "tokenizer_config.json", config)


def marked_dtype(tokenizer: Tokenizer) -> type[np.unsignedinteger]:
    """Between the stages, a token is its id times 2, plus 1 if it continues a word."""
    return np.uint16 if len(tokenizer) <= 1 << 15 else np.uint32
