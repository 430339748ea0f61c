"""BERT's WordPiece tokenizer: loading it from any of its published forms, saving it, and running it in bulk."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.outputs import write_json, write_text
from bertforge.files.text import read_json, read_lines
from bertforge.preprocessing.ragged import offsets_of, ranges

SPECIAL_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
CONTINUATION = "##"
_UNUSED = re.compile(r"\[unused\d+\]")


def wordpiece(pieces: Sequence[str], lowercase: bool) -> tokenizers.Tokenizer:
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=SPECIAL_TOKENS["unk"]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.pad, self.unk, self.cls, self.sep, self.mask = map(backend.token_to_id, SPECIAL_TOKENS.values())
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens(list(SPECIAL_TOKENS.values()))
        backend.encode_special_tokens = True  # a "[SEP]" in the text is text
        backend.decoder = decoders.WordPiece()
        backend.post_processor = processors.BertProcessing(("[SEP]", self.sep), ("[CLS]", self.cls))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.backend,)  # the backend's own pickle forgets `encode_special_tokens`

    @cached_property
    def pieces(self) -> list[str]:
        by_id = {index: piece for piece, index in self.backend.get_vocab().items()}
        # A vocab.txt that repeats a line leaves an id with no piece.
        return [by_id.get(index, f"[unused{index:09}]") for index in range(max(by_id) + 1)]

    def __len__(self) -> int:
        return len(self.pieces)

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
        return hashlib.sha256(json.dumps([self.pieces, self.normalization]).encode()).hexdigest()[:16]

    @cached_property
    def is_ordinary(self) -> np.ndarray:
        """By id: false for special and unused tokens."""
        ordinary = np.array([not _UNUSED.fullmatch(piece) for piece in self.pieces])
        ordinary[[index for index, token in self.backend.get_added_tokens_decoder().items() if token.special]] = False
        return ordinary

    @cached_property
    def starts_word(self) -> np.ndarray:
        """By id: false for the pieces that continue a word."""
        return np.array([not piece.startswith(CONTINUATION) for piece in self.pieces])

    @property
    def dtype(self) -> type[np.unsignedinteger]:
        return np.uint16 if len(self) <= 1 << 16 else np.uint32

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All the texts' ids end to end, with no [CLS] or [SEP], and each text's length.

        No piece spans a space, so each distinct word is tokenized only once.
        """
        words = pc.split_pattern(pa.array(texts, pa.large_string()), " ")
        coded = words.values.dictionary_encode()
        encodings = self.backend.encode_batch_fast(coded.dictionary.to_pylist(), add_special_tokens=False)
        distinct = [encoding.ids for encoding in encodings]
        distinct_ids = np.fromiter(itertools.chain.from_iterable(distinct), self.dtype)
        distinct_lengths = np.fromiter(map(len, distinct), np.int64)
        which = coded.indices.to_numpy()
        lengths = distinct_lengths[which]
        ids = distinct_ids[ranges(offsets_of(distinct_lengths)[which], lengths)]
        return ids, np.diff(offsets_of(lengths)[words.offsets.to_numpy()])

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.pieces[index] for index in ids).replace(f" {CONTINUATION}", "")

    def save(self, folder: Path, longest: int | None = None) -> None:
        """Writes the files that `transformers.AutoTokenizer` reads."""
        folder.mkdir(parents=True, exist_ok=True)
        config: dict[str, Any] = {"tokenizer_class": "BertTokenizer", **self.normalization}
        config |= {f"{role}_token": token for role, token in SPECIAL_TOKENS.items()}
        if longest:
            config["model_max_length"] = longest
        write_text(folder / "vocab.txt", "".join(f"{piece}\n" for piece in self.pieces))
        write_text(folder / "tokenizer.json", self.backend.to_str())
        write_json(folder / "tokenizer_config.json", config)


def _from_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    text = json.dumps(read_json(path))
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{path}: not a tokenizer ({error}). Restore the file from its source.") from None
    if not (
        isinstance(backend.model, models.WordPiece)
        and backend.model.continuing_subword_prefix == CONTINUATION
        and isinstance(backend.normalizer, normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    ):
        raise UserError(f"{path}: not BERT's kind of tokenizer (WordPiece). Make one with `bertforge vocab`.")
    return backend


def _from_vocab_txt(path: Path, added_tokens: Path | None) -> tokenizers.Tokenizer:
    pieces = [line.rstrip(" \t") for line in read_lines(path)]
    while pieces and not pieces[-1]:
        pieces.pop()
    has_capitals = any(piece != piece.lower() and not re.fullmatch(r"\[.+\]|<.+>", piece) for piece in pieces)
    backend = wordpiece(pieces, lowercase=not has_capitals)
    if added_tokens:
        ids = read_json(added_tokens)
        backend.add_tokens(sorted(ids, key=ids.__getitem__))
    return backend


def load_tokenizer(source: ModelSource) -> Tokenizer:
    if path := source.find("tokenizer.json"):
        backend = _from_tokenizer_json(path)
    elif path := source.find("vocab.txt"):
        backend = _from_vocab_txt(path, source.find("added_tokens.json"))
    else:
        raise UserError(f"{source} holds no tokenizer.json or vocab.txt. Make a tokenizer with `bertforge vocab`.")
    if missing := [token for token in SPECIAL_TOKENS.values() if backend.token_to_id(token) is None]:
        raise UserError(f"{path}: the vocabulary lacks {', '.join(missing)}. Use a BERT vocabulary.")

    # As in `transformers`, the config has the last word on normalization.
    config_path = source.find("tokenizer_config.json")
    config = read_json(config_path) if config_path else {}
    normalizer = backend.normalizer
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=config.get("do_lower_case", normalizer.lowercase),
        strip_accents=config.get("strip_accents", normalizer.strip_accents),
        handle_chinese_chars=config.get("tokenize_chinese_chars", normalizer.handle_chinese_chars),
    )
    return Tokenizer(backend)
