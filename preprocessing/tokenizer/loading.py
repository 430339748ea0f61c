"""Loading a tokenizer from any of its published forms. It gives the ids of `AutoTokenizer`, or it is refused."""

import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.stored_settings import not_implemented, spelt
from bertforge.files.text import read_json
from bertforge.preprocessing.tokenizer.added_tokens import AddedTokens
from bertforge.preprocessing.tokenizer.config import PLAIN_CLASSES, TokenizerConfig, read_tokenizer_config
from bertforge.preprocessing.tokenizer.encoding import (
    CONTINUATION,
    Tokenizer,
    assemble,
    has_pre_tokenizer,
    normalization_of,
    without_added_tokens,
)

log = logging.getLogger(__name__)

_FEWEST_CAPITALS = 0.05  # of a cased vocabulary's tokens with letters
_MAKE_ONE = "Use BERT's kind of tokenizer, or make one with `bertforge vocab`"
_LINE_END = re.compile(r"[^\S\x1c-\x1f]+$")  # white space as `tokenizers` knows it


def _from_tokenizer_json(path: Path, pipeline: dict[str, Any], is_rebuilt: bool) -> tokenizers.Tokenizer:
    """A tokenizer that `is_rebuilt` by its class must be one that the class can build."""
    try:
        backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{path}: not a tokenizer ({error}). Restore the file from its source.") from None
    model, normalizer = backend.model, pipeline.get("normalizer") or {}
    kind = type(model).__name__
    if kind != "WordPiece" and (is_rebuilt or kind not in ("BPE", "Unigram")):
        raise not_implemented(path, f"{'BertTokenizer with ' * is_rebuilt}model.type", kind, _MAKE_ONE)
    if kind == "WordPiece" and model.continuing_subword_prefix != CONTINUATION:
        raise not_implemented(path, "model.continuing_subword_prefix", model.continuing_subword_prefix, _MAKE_ONE)
    if kind == "BPE" and model.dropout:
        raise not_implemented(path, "model.dropout", model.dropout, "Set it to null")
    for name, needed in (("type", "BertNormalizer"), ("clean_text", True)):
        if normalizer.get(name) != needed:
            raise not_implemented(path, f"normalizer.{name}", normalizer.get(name), _MAKE_ONE)
    if not has_pre_tokenizer(backend, segments=False) and (is_rebuilt or not has_pre_tokenizer(backend, segments=True)):
        raise not_implemented(path, "pre_tokenizer", pipeline.get("pre_tokenizer"), _MAKE_ONE)
    return backend


def _read_vocab_txt(path: Path) -> dict[str, int]:
    """Only a line feed ends a line, as the number of a token's line is its id."""
    try:
        lines = path.read_bytes().decode("utf-8-sig").rstrip(" \t\r\n").split("\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 ({error}). Convert it, or restore it from its source.") from None
    vocabulary = {}
    for index, line in enumerate(lines):
        token = _LINE_END.sub("", line)
        # Google's Chinese vocabulary has tokens that are white space. No text gives them, but they keep their names.
        vocabulary[line.rstrip(" \t\r") if token in ("", CONTINUATION) else token] = index
    return vocabulary


def _is_uncased(tokens: Iterable[str], path: Path) -> bool:
    cased = [token for token in tokens if token.lower() != token.upper() and not re.fullmatch(r"\[.+\]|<.+>", token)]
    capitalized = [token for token in cased if token != token.lower()]
    if 0 < len(capitalized) < _FEWEST_CAPITALS * len(cased):
        raise UserError(
            f"{path}: its casing is unclear, as only {len(capitalized)} of its tokens have capitals (such as "
            f'"{capitalized[0]}"). Put a tokenizer_config.json beside it with {{"do_lower_case": true}} or false.'
        )
    if capitalized:
        log.warning(
            "%s has capitals, so text keeps its case. transformers lower-cases it, unless a tokenizer_config.json "
            'beside it has {"do_lower_case": false}',
            path,
        )
    return not capitalized


def _bert_backend(vocabulary: dict[str, int], unknown: str, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    model = models.WordPiece(vocabulary, unk_token=unknown)
    backend = assemble(model, settings.get("do_lower_case", True), settings.get("strip_accents"))
    backend.normalizer.handle_chinese_chars = settings.get("tokenize_chinese_chars", True)
    return backend


def _from_vocab_txt(path: Path, unknown: str, config: TokenizerConfig) -> tokenizers.Tokenizer:
    vocabulary, settings = _read_vocab_txt(path), config.stored
    if "do_lower_case" not in settings:
        settings = settings | {"do_lower_case": _is_uncased(vocabulary, path)}
    return _bert_backend(vocabulary, unknown, settings)


def _rebuilt(path: Path, stored: tokenizers.Tokenizer, unknown: str, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """The config has the last word. Where it is silent, `transformers` takes a default over what the file says."""
    backend = _bert_backend(stored.get_vocab(with_added_tokens=False), unknown, config.stored)
    theirs, own = normalization_of(backend), normalization_of(stored)
    if stored.normalizer.strip_accents is None:
        del own["strip_accents"]  # it follows the casing in both
    for name, value in own.items():
        if name not in config.stored and value != theirs[name]:
            raise UserError(
                f"{path} has {spelt(name, value)}, but {config.path.name} does not set it, so transformers would take "
                f"{spelt(name, theirs[name])}. Set it there to what the model was trained with."
            )
    return backend


def _check_template(path: Path, stored: tokenizers.Tokenizer, tokenizer: Tokenizer) -> None:
    """Rows are put together here, and not by the tokenizer's post-processor, so that must be BERT's."""
    stored.no_padding()
    stored.no_truncation()
    text = tokenizer.backend.encode(tokenizer.names["mask"], add_special_tokens=False)
    for texts in ([text], [text, text]):
        found, wanted = stored.post_process(*texts), tokenizer.backend.post_process(*texts)
        if (found.ids, found.type_ids) != (wanted.ids, wanted.type_ids):
            template = json.loads(stored.to_str())["post_processor"]
            raise not_implemented(path, "post_processor", template, "Use one that gives [CLS] A [SEP] B [SEP]")


def load_tokenizer(source: ModelSource, of_model: bool = False) -> Tokenizer:
    """With `of_model`, the tokenizer must also frame, cut and pad rows as BERT's does: its model relies on that."""
    config, stored, pipeline = read_tokenizer_config(source), None, {}
    if path := source.find("tokenizer.json"):
        pipeline = read_json(path)
        stored = _from_tokenizer_json(path, pipeline, config.is_rebuilt)
    elif config.tokenizer_class in PLAIN_CLASSES:
        raise UserError(f"{source} has no tokenizer.json, which its tokenizer_class needs. Restore it from its source.")
    elif not (path := source.find("vocab.txt")):
        raise UserError(f"{source} holds no tokenizer.json or vocab.txt. Make a tokenizer with `bertforge vocab`.")
    added = AddedTokens.read(source, config, pipeline.get("added_tokens", []))
    unknown = added.names["unk"]

    if stored is None:
        backend = _from_vocab_txt(path, unknown, config)
    elif config.is_rebuilt:
        backend = _rebuilt(path, stored, unknown, config)
    else:
        backend = without_added_tokens(stored)
    if getattr(backend.model, "unk_token", None) not in (None, unknown) or backend.token_to_id(unknown) is None:
        raise UserError(f"{path}: the vocabulary lacks {unknown} as its unknown token. Set unk_token in {config.path}.")
    added.add_to(backend, path)
    if of_model and not config.is_rebuilt:  # then transformers knows no special token that the files leave out
        listed = set(map(str, backend.get_added_tokens_decoder().values()))
        for role, name in added.names.items():
            if name not in listed:
                raise UserError(f'{config.path} names no {role}_token. Set it, such as to "{name}".')
    tokenizer = Tokenizer(backend, added.names, config.stored.get("split_special_tokens", False))

    if stored is not None and not config.is_rebuilt and (of_model or stored.post_processor is not None):
        _check_template(path, stored, tokenizer)
    if of_model:
        config.check_rows(pipeline)
    return tokenizer
