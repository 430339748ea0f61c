"""What config.json may say. Each setting is implemented, known to change no output, or refused."""

import math
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError
from bertforge.files.stored_settings import check_known, not_implemented, wrong_value

CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "segments": "type_vocab_size",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "classifier_dropout": "classifier_dropout",
    "norm_eps": "layer_norm_eps",
    "pad_id": "pad_token_id",
}
ARCHITECTURE = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
}
CLASSES = {
    "pretraining": "BertForPreTraining",
    "sequence": "BertForSequenceClassification",
    "tokens": "BertForTokenClassification",
    "span": "BertForQuestionAnswering",
    "choice": "BertForMultipleChoice",
    "cnn": "BertModel",  # which leaves the head out
    "encoder": "BertModel",
    "detection": "ElectraForPreTraining",
    "generator": "ElectraForMaskedLM",
}
ELECTRA_EMBEDDING_SIZE = 128  # if config.json does not say
OWN_KEY = "bertforge"

_OTHER_CLASSES = ("BertForMaskedLM", "BertForNextSentencePrediction", "BertLMHeadModel", "ElectraModel")
_KNOWN_CLASSES = (*CLASSES.values(), *_OTHER_CLASSES)
# The others are for ELECTRA's multiple-choice head, which is not read.
_ONLY_ELECTRAS = ("embedding_size", "summary_type", "summary_use_proj", "summary_activation", "summary_last_dropout")
_PROBLEM_TYPES = (None, "regression", "single_label_classification", "multi_label_classification")
_NEEDED_SIZES = ("vocab_size", "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
_READ_ELSEWHERE = ("architectures", "id2label", "num_labels", "problem_type", "tokenizer_class", OWN_KEY)
_NO_EFFECT = (
    # How it was made, stored or run. The precision is the user's choice here.
    *("transformers_version", "name_or_path", "dtype", "torch_dtype", "use_bfloat16", "initializer_range", "label2id"),
    *("gradient_checkpointing", "chunk_size_feed_forward", "attn_implementation", "torchscript", "tf_legacy_loss"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_past", "use_cache", "finetuning_task"),
    *("task_specific_params", "prefix", "transformers.js_config", "xla_device", "tie_encoder_decoder"),
    # For generating text. Older versions of transformers wrote them all.
    *("bos_token_id", "eos_token_id", "eos_token_ids", "sep_token_id", "cls_token_id", "mask_token_id", "unk_token_id"),
    *("decoder_start_token_id", "max_length", "min_length", "do_sample", "early_stopping", "temperature", "top_k"),
    *("top_p", "typical_p", "num_beams", "num_beam_groups", "num_return_sequences", "diversity_penalty"),
    *("length_penalty", "repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "output_scores"),
    *("return_dict_in_generate", "remove_invalid_values"),
    # The notes of Google's, deepset's and sentence-transformers' trainers.
    *("directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_type"),
    *("pooler_size_per_head", "name", "language", "sbert_ce_default_activation_function", "sentence_transformers"),
)


def is_electra(stored: dict[str, Any]) -> bool:
    """Its encoder is BERT's, but for embeddings that may have a width of their own."""
    return stored.get("model_type") == "electra"


def _check_numbers(path: Path, stored: dict[str, Any]) -> None:
    for name in _NEEDED_SIZES:
        if stored.get(name) is None:
            raise UserError(f"{path}: {name} is missing. Restore the file from its source.")
    given = {name: value for name, value in stored.items() if value is not None}
    for name in (*_NEEDED_SIZES, "max_position_embeddings", "type_vocab_size", "embedding_size"):
        if type(size := given.get(name, 1)) is not int or size < 1:
            raise wrong_value(path, name, size, "a whole number above 0")
    for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"):
        if type(rate := given.get(name, 0)) not in (int, float) or not 0 <= rate < 1:
            raise wrong_value(path, name, rate, "a number from 0 to under 1")
    if type(eps := given.get("layer_norm_eps", 0)) not in (int, float) or not 0 <= eps < math.inf:
        raise wrong_value(path, "layer_norm_eps", eps, "a number from 0 up")
    if type(pad_id := given.get("pad_token_id", 0)) is not int or pad_id >= stored["vocab_size"]:
        raise wrong_value(path, "pad_token_id", pad_id, "an id of the vocabulary")
    if stored["hidden_size"] % (heads := stored["num_attention_heads"]):
        raise wrong_value(path, "hidden_size", stored["hidden_size"], f"a multiple of num_attention_heads={heads}")


def _check_head(path: Path, stored: dict[str, Any]) -> None:
    classes = stored.get("architectures") or []
    if not isinstance(classes, list) or not all(name in _KNOWN_CLASSES for name in classes):
        encoder = "ElectraModel" if is_electra(stored) else "BertModel"
        remedy = f'To use its encoder alone, set it to ["{encoder}"] in a copy of the folder'
        raise not_implemented(path, "architectures", classes, remedy)
    if stored.get("problem_type") not in _PROBLEM_TYPES:
        raise not_implemented(path, "problem_type", stored["problem_type"])
    own = stored.get(OWN_KEY, {})
    if not isinstance(own, dict) or own.get("kind", "pretraining") not in list(CLASSES):
        raise not_implemented(path, OWN_KEY, own, "Upgrade Bertforge, or restore the file from its source")
    for name, kind in (("max_len", int), ("text_columns", list), ("windows", bool)):
        if not isinstance(own.get(name, kind()), kind):
            raise wrong_value(path, f"{OWN_KEY}.{name}", own[name], f"of type {kind.__name__}")


def check_config(path: Path, stored: dict[str, Any]) -> None:
    architecture = ARCHITECTURE | {"model_type": "electra"} if is_electra(stored) else ARCHITECTURE
    for name, needed in architecture.items():
        if stored.get(name, needed) != needed:
            raise UserError(f"{path} has {name}={stored[name]}, so it is not the paper's BERT ({needed}). Use one.")
    _check_numbers(path, stored)
    _check_head(path, stored)
    fixed = {"add_cross_attention": False, "is_encoder_decoder": False, "is_causal": False}
    known = {*CONFIG_NAMES.values(), *ARCHITECTURE, *_READ_ELSEWHERE, *_NO_EFFECT}
    if is_electra(stored):
        known.update(_ONLY_ELECTRAS)
    else:
        fixed["embedding_size"] = stored["hidden_size"]
    check_known(path, stored, known, fixed)
