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
# And these build their own: see rebuilding.py.
ROBERTA_CLASSES = ("RobertaTokenizer", "XLMRobertaTokenizer")
# These run tokenizer.json as it stands.
PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_BERT_MODEL_TYPES = (
    *("bert", "convbert", "distilbert", "electra", "ernie", "layoutlm", "megatron-bert", "mobilebert", "nomic_bert"),
    "squeezebert",
)
_CLASS_OF_MODEL_TYPE = dict.fromkeys(_BERT_MODEL_TYPES, "BertTokenizer") | {
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}

_SWITCHES = ("do_lower_case", "strip_accents", "tokenize_chinese_chars", "split_special_tokens")
ROBERTA_SWITCHES = ("add_prefix_space", "trim_offsets")
_LENGTHS = ("model_max_length", "max_len")
_IMPLEMENTED = {
    *("tokenizer_class", "model_input_names", "padding_side", "truncation_side", BY_ID, EXTRA, OLD_EXTRA),
    *_SWITCHES,
    *ROBERTA_SWITCHES,
    *_LENGTHS,
}
_NO_EFFECT = {
    # How the files were found or saved.
    *("name_or_path", "backend", "is_local", "local_files_only", "use_fast", "from_slow", "processor_class", "verbose"),
    *("tokenizer_file", "full_tokenizer_file", "vocab_file", "special_tokens_map_file", "added_tokens_file"),
    "merges_file",
    *("cache_dir", "revision", "subfolder", "trust_remote_code", "files_loaded", "transformers_version", "model_type"),
    # Arguments of a call, which the tokenizer stores and does not read again.
    *("max_length", "stride", "truncation", "truncation_strategy", "padding", "pad_to_multiple_of"),
    *("pad_token_type_id", "return_tensors", "return_token_type_ids", "return_attention_mask"),
    # For decoding and chat.
    *("clean_up_tokenization_spaces", "chat_template", "wordpieces_prefix", "errors", "spaces_between_special_tokens"),
    # Of other classes. Those above never read them.
    *("do_basic_tokenize", "never_split", "legacy", "keep_accents", "vocab_size"),
    *("clean_text", "lowercase", "handle_chinese_chars"),
}
_SHORTEST_LIMIT = 3  # [CLS], a token and [SEP]


@dataclass(frozen=True)
class TokenizerConfig:
    path: Path  # where it is, or would be
    stored: dict[str, Any]
    tokenizer_class: str | None  # None if no file says, as when there is no model
    model: dict[str, Any]  # the config.json beside it, if there is one

    @property
    def is_rebuilt(self) -> bool:
        return self.tokenizer_class in (*BERT_CLASSES, *ROBERTA_CLASSES)

    @property
    def longest(self) -> float | None:
        return self.stored.get("model_max_length", self.stored.get("max_len"))

    def check_rows(self, pipeline: dict[str, Any], marks_b: bool) -> None:
        """What matters only to a model that was trained with this tokenizer. `pipeline` is its tokenizer.json."""
        for step in ("truncation", "padding"):
            usual = (pipeline.get(step) or {}).get("direction", "right").lower()
            if (side := self.stored.get(f"{step}_side", usual)) != "right":
                raise not_implemented(self.path, f"{step}_side", side, 'Set it to "right" in a copy of the folder')
        if not marks_b or self.model.get("model_type") == "modernbert" or self.model.get("type_vocab_size") in (0, 1):
            return
        has_segments = self.tokenizer_class not in ("DistilBertTokenizer", *PLAIN_CLASSES)
        usual_inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * has_segments
        inputs = self.stored.get("model_input_names", usual_inputs)
        if not isinstance(inputs, list) or "token_type_ids" not in inputs:
            remedy = 'Give a copy of the folder model_input_names with "token_type_ids", which mark a second text'
            raise not_implemented(self.path, "model_input_names", inputs, remedy)


def _tokenizer_class(path: Path, stored: dict[str, Any], model_path: Path | None, model: dict[str, Any]) -> str | None:
    remedy = "Use the tokenizer of a BERT, RoBERTa, XLM-R or ModernBERT, or make one with `bertforge vocab`"
    if model.get("model_type") == "modernbert":  # whatever class the files name
        return PLAIN_CLASSES[0]
    if not stored.get("tokenizer_class"):
        if not model_path:
            return None
        path, stored = model_path, model
    if name := stored.get("tokenizer_class"):
        if (known := str(name).removesuffix("Fast")) not in (*BERT_CLASSES, *ROBERTA_CLASSES, *PLAIN_CLASSES):
            raise not_implemented(path, "tokenizer_class", name, remedy)
        return known
    if (model_type := str(stored.get("model_type", "bert"))) not in _CLASS_OF_MODEL_TYPE:
        raise not_implemented(path, "the tokenizer of model_type", model_type, remedy)
    return _CLASS_OF_MODEL_TYPE[model_type]


def read_tokenizer_config(source: ModelSource, of_model: bool = True) -> TokenizerConfig:
    found = source.find("tokenizer_config.json")
    path, stored = found or Path(source.name, "tokenizer_config.json"), read_json(found) if found else {}
    # An offline cache may hold a tokenizer without its model's files.
    can_do_without = stored.get("tokenizer_class") and not of_model and not source.is_folder
    model_path = None if can_do_without else source.find("config.json")
    model = read_json(model_path) if model_path else {}
    config = TokenizerConfig(path, stored, _tokenizer_class(path, stored, model_path, model), model)
    tokens = {name for name in stored if name.endswith("_token")}
    check_known(path, stored, _IMPLEMENTED | _NO_EFFECT | tokens, {"add_special_tokens": True})
    for name in _SWITCHES + ROBERTA_SWITCHES * (config.tokenizer_class in ROBERTA_CLASSES):
        value = stored.get(name, False)
        if not isinstance(value, bool) and (name, value) != ("strip_accents", None):
            raise wrong_value(path, name, value, "true or false")
    for name in _LENGTHS:
        value = stored.get(name)
        if value is not None and not (isinstance(value, int | float) and value >= _SHORTEST_LIMIT):
            raise wrong_value(path, name, value, f"a length of {_SHORTEST_LIMIT} or more")
    return config
