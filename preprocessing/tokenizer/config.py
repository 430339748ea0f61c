"""tokenizer_config.json: each setting is implemented, known to change no id, or refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertforge.files.hub import ModelSource
from bertforge.files.stored_settings import check_known, not_implemented, wrong_value
from bertforge.files.text import read_json

EXTRA, OLD_EXTRA, BY_ID = "extra_special_tokens", "additional_special_tokens", "added_tokens_decoder"
# These build BERT's tokenizer from the vocabulary and the config, whatever else tokenizer.json says.
BERT_CLASSES = (
    *("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "LayoutLMTokenizer"),
    *("MobileBertTokenizer", "SqueezeBertTokenizer"),
)
# These run tokenizer.json as it stands.
PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_BERT_MODEL_TYPES = (
    *("bert", "convbert", "distilbert", "electra", "ernie", "layoutlm", "megatron-bert", "mobilebert", "nomic_bert"),
    "squeezebert",
)

_SWITCHES = ("do_lower_case", "strip_accents", "tokenize_chinese_chars", "split_special_tokens")
_LENGTHS = ("model_max_length", "max_len")
_IMPLEMENTED = {
    *("tokenizer_class", "model_input_names", "padding_side", "truncation_side", BY_ID, EXTRA, OLD_EXTRA),
    *_SWITCHES,
    *_LENGTHS,
}
_NO_EFFECT = {
    # How the files were found or saved.
    *("name_or_path", "backend", "is_local", "local_files_only", "use_fast", "from_slow", "processor_class", "verbose"),
    *("tokenizer_file", "full_tokenizer_file", "vocab_file", "special_tokens_map_file", "added_tokens_file"),
    *("cache_dir", "revision", "subfolder", "trust_remote_code", "files_loaded", "transformers_version", "model_type"),
    # Arguments of a call, which the tokenizer stores and does not read again.
    *("max_length", "stride", "truncation", "truncation_strategy", "padding", "pad_to_multiple_of"),
    *("pad_token_type_id", "return_tensors", "return_token_type_ids", "return_attention_mask"),
    # For decoding and chat.
    *("clean_up_tokenization_spaces", "chat_template", "wordpieces_prefix"),
    # Of other classes. Those above never read them.
    *("do_basic_tokenize", "never_split", "add_prefix_space", "legacy", "keep_accents", "vocab_size"),
    *("clean_text", "lowercase", "handle_chinese_chars"),
}
_SHORTEST_LIMIT = 3  # [CLS], a token and [SEP]


@dataclass(frozen=True)
class TokenizerConfig:
    path: Path  # where it is, or would be
    stored: dict[str, Any]
    tokenizer_class: str | None  # None if no file says, as when there is no model

    @property
    def is_rebuilt(self) -> bool:
        return self.tokenizer_class in BERT_CLASSES

    @property
    def longest(self) -> float | None:
        return self.stored.get("model_max_length", self.stored.get("max_len"))

    def check_rows(self, pipeline: dict[str, Any]) -> None:
        """What matters only to a model that was trained with this tokenizer. `pipeline` is its tokenizer.json."""
        for step in ("truncation", "padding"):
            usual = (pipeline.get(step) or {}).get("direction", "right").lower()
            if (side := self.stored.get(f"{step}_side", usual)) != "right":
                raise not_implemented(self.path, f"{step}_side", side, 'Set it to "right" in a copy of the folder')
        has_segments = self.tokenizer_class not in ("DistilBertTokenizer", *PLAIN_CLASSES)
        usual_inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * has_segments
        inputs = self.stored.get("model_input_names", usual_inputs)
        if not isinstance(inputs, list) or "token_type_ids" not in inputs:
            remedy = 'Give a copy of the folder model_input_names with "token_type_ids", which mark a second text'
            raise not_implemented(self.path, "model_input_names", inputs, remedy)


def _tokenizer_class(source: ModelSource, path: Path, stored: dict[str, Any]) -> str | None:
    remedy = "Use a model with BERT's own tokenizer, or make one with `bertforge vocab`"
    if not stored.get("tokenizer_class"):
        if not (model_path := source.find("config.json")):
            return None
        path, stored = model_path, read_json(model_path)
    if name := stored.get("tokenizer_class"):
        if (known := str(name).removesuffix("Fast")) not in (*BERT_CLASSES, *PLAIN_CLASSES):
            raise not_implemented(path, "tokenizer_class", name, remedy)
        return known
    if (model_type := stored.get("model_type", "bert")) not in _BERT_MODEL_TYPES:
        raise not_implemented(path, "the tokenizer of model_type", model_type, remedy)
    return "BertTokenizer"


def read_tokenizer_config(source: ModelSource) -> TokenizerConfig:
    found = source.find("tokenizer_config.json")
    path, stored = found or Path(source.name, "tokenizer_config.json"), read_json(found) if found else {}
    config = TokenizerConfig(path, stored, _tokenizer_class(source, path, stored))
    tokens = {name for name in stored if name.endswith("_token")}
    check_known(path, stored, _IMPLEMENTED | _NO_EFFECT | tokens, {"add_special_tokens": True})
    for name in _SWITCHES:
        value = stored.get(name, False)
        if not isinstance(value, bool) and (name, value) != ("strip_accents", None):
            raise wrong_value(path, name, value, "true or false")
    for name in _LENGTHS:
        value = stored.get(name)
        if value is not None and not (isinstance(value, int | float) and value >= _SHORTEST_LIMIT):
            raise wrong_value(path, name, value, f"a length of {_SHORTEST_LIMIT} or more")
    return config
