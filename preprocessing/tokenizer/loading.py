"""Loading a tokenizer from any of its published forms."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import models, normalizers

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.text import read_json, read_lines
from bertforge.preprocessing.tokenizer.encoding import (
    CONTINUATION,
    SPECIAL_TOKENS,
    Tokenizer,
    assemble,
    pre_tokenizer_for,
    wordpiece,
)

_FEWEST_CAPITALS = 0.05  # of a cased vocabulary's tokens with letters


def _from_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    text = json.dumps(read_json(path))
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{path}: not a tokenizer ({error}). Restore the file from its source.") from None
    if not (
        (not isinstance(backend.model, models.WordPiece) or backend.model.continuing_subword_prefix == CONTINUATION)
        and isinstance(backend.normalizer, normalizers.BertNormalizer)
        and backend.pre_tokenizer is not None
        and backend.pre_tokenizer.__getstate__() == pre_tokenizer_for(backend.model).__getstate__()
    ):
        raise UserError(f"{path}: not BERT's kind of tokenizer. Make one with `bertforge vocab`.")
    return backend


def _is_uncased(tokens: Sequence[str], path: Path) -> bool:
    cased = [token for token in tokens if token.lower() != token.upper() and not re.fullmatch(r"\[.+\]|<.+>", token)]
    capitalized = [token for token in cased if token != token.lower()]
    if 0 < len(capitalized) < _FEWEST_CAPITALS * len(cased):
        raise UserError(
            f"{path}: its casing is unclear, as only {len(capitalized)} of its tokens have capitals (such as "
            f'"{capitalized[0]}"). Put a tokenizer_config.json beside it with {{"do_lower_case": true}} or false.'
        )
    return not capitalized


def _from_vocab_txt(path: Path, added_tokens: Path | None, lowercase: bool | None) -> tokenizers.Tokenizer:
    tokens = [line.rstrip(" \t") for line in read_lines(path)]
    while tokens and not tokens[-1]:
        tokens.pop()
    backend = assemble(wordpiece(tokens), _is_uncased(tokens, path) if lowercase is None else lowercase)
    if added_tokens:
        ids = read_json(added_tokens)
        backend.add_tokens(sorted(ids, key=ids.__getitem__))
    return backend


def load_tokenizer(source: ModelSource) -> Tokenizer:
    config_path = source.find("tokenizer_config.json")
    config = read_json(config_path) if config_path else {}
    if path := source.find("tokenizer.json"):
        backend = _from_tokenizer_json(path)
    elif path := source.find("vocab.txt"):
        backend = _from_vocab_txt(path, source.find("added_tokens.json"), config.get("do_lower_case"))
    else:
        raise UserError(f"{source} holds no tokenizer.json or vocab.txt. Make a tokenizer with `bertforge vocab`.")
    if missing := [token for token in SPECIAL_TOKENS.values() if backend.token_to_id(token) is None]:
        raise UserError(f"{path}: the vocabulary lacks {', '.join(missing)}. Use a BERT vocabulary.")

    # As in `transformers`, the config has the last word on normalization.
    normalizer = backend.normalizer
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=config.get("do_lower_case", normalizer.lowercase),
        strip_accents=config.get("strip_accents", normalizer.strip_accents),
        handle_chinese_chars=config.get("tokenize_chinese_chars", normalizer.handle_chinese_chars),
    )
    return Tokenizer(backend)
