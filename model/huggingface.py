"""Reading and writing the model files of a Hugging Face folder. Only safetensors: a pickle can run code."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.outputs import write_json
from bertforge.files.text import read_json
from bertforge.kernels.sets import Kernels
from bertforge.model.config import BertConfig, Head
from bertforge.model.heads import BertForTask
from bertforge.model.hf_names import HfTensor, current_name, hf_tensors
from bertforge.model.layers import DRAWS_WEIGHTS, INITIAL_DEVIATION
from bertforge.model.pretraining import BertForPretraining
from bertforge.model.tensor_files import InParts, write_tensors

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "segments": "type_vocab_size",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "norm_eps": "layer_norm_eps",
    "pad_id": "pad_token_id",
}
_ARCHITECTURE = {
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
}
_OWN_KEY = "bertforge"
Model = BertForPretraining | BertForTask


def _read_head(stored: dict[str, Any], path: Path) -> Head:
    classes = stored.get("architectures") or ()
    kind = next((kind for kind, name in CLASSES.items() if name in classes and kind != "cnn"), "pretraining")
    try:
        names = stored.get("id2label") or {str(at): f"LABEL_{at}" for at in range(stored.get("num_labels", 2))}
        head = Head(**{"kind": kind, **stored.get(_OWN_KEY, {})})
        labels = tuple(str(names[str(at)]) for at in range(len(names)))
    except (KeyError, TypeError):
        raise UserError(f"{path}: id2label or {_OWN_KEY} is damaged. Restore the file from its source.") from None
    if stored.get("problem_type") == "multi_label_classification" and head.kind == "sequence":
        if len(labels) < 2:
            return Head()  # no task here reads one output as a probability
        head = dataclasses.replace(head, task="multilabel")
    has_labels = head.kind == "tokens" or (head.kind in ("sequence", "cnn") and len(labels) > 1)
    return dataclasses.replace(head, labels=labels if has_labels else (), text_columns=tuple(head.text_columns))


def _describe_head(head: Head) -> dict[str, Any]:
    described: dict[str, Any] = {"architectures": [CLASSES[head.kind]]}
    if labels := ("score",) if head.is_regression else head.labels:
        described |= {"id2label": dict(enumerate(labels)), "label2id": {name: at for at, name in enumerate(labels)}}
    if head.kind == "sequence":
        classification = "multi_label_classification" if head.is_multilabel else "single_label_classification"
        described["problem_type"] = "regression" if head.is_regression else classification
    if head.outputs:
        described[_OWN_KEY] = {name: value for name, value in dataclasses.asdict(head).items() if name != "labels"}
    return described


def read_config(source: ModelSource) -> BertConfig:
    path = source.find(CONFIG)
    if path is None:
        raise UserError(f"{source} has no {CONFIG}. Name a finished run, a checkpoint or a Hugging Face BERT.")
    stored = read_json(path)
    for name, needed in _ARCHITECTURE.items():
        if stored.get(name, needed) != needed:
            raise UserError(f"{source} has {name}={stored[name]}, so it is not the paper's BERT ({needed}). Use one.")
    values = {ours: stored[theirs] for ours, theirs in _CONFIG_NAMES.items() if stored.get(theirs) is not None}
    for ours in ("vocab_size", "layers", "hidden", "heads", "intermediate"):
        if not isinstance(values.get(ours), int):
            raise UserError(f"{path}: {_CONFIG_NAMES[ours]} is missing or no number. Restore the file from its source.")
    return BertConfig(**values, head=_read_head(stored, path))


def _weight_files(source: ModelSource) -> list[Path]:
    if path := source.find(WEIGHTS):
        return [path]
    if index := source.find(f"{WEIGHTS}.index.json"):
        names = sorted(set(read_json(index).get("weight_map", {}).values()))
        return [source.find(name) or index.with_name(name) for name in names]
    raise UserError(
        f"{source} has no {WEIGHTS}. A pytorch_model.bin is a pickle, and is not opened here: "
        "if you trust it, load it in transformers and call save_pretrained."
    )


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Memory-mapped: bytes are read as they are used."""
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path}: damaged or cut short ({error}). Copy or download it again.") from None


def read_weights(source: ModelSource, config: BertConfig) -> dict[str, Tensor]:
    """The Hugging Face tensors that the source has. Those of the heads may be missing; the encoder's may not."""
    stored = {current_name(name): value for path in _weight_files(source) for name, value in read_tensors(path).items()}
    # A writer that drops tied duplicates may have kept either name.
    for name, twin in (
        ("bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
        ("cls.predictions.bias", "cls.predictions.decoder.bias"),
    ):
        if twin in stored and not torch.equal(stored.setdefault(name, stored[twin]), stored[twin]):
            raise UserError(f"{source}: {twin} is not tied to {name}, so it is not the paper's BERT. Use one.")
    weights = {}
    for tensor in hf_tensors(config):
        found = stored.get(tensor.name)
        if found is None and tensor.is_head:
            continue
        if found is None or found.shape != tensor.shape:
            state = "is missing" if found is None else f"has shape {tuple(found.shape)}, not {tensor.shape}"
            raise UserError(f"{source}: {tensor.name} {state}. Check that {CONFIG} belongs to these weights.")
        weights[tensor.name] = found
    return weights


def view_of(model: Model, tensor: HfTensor) -> Tensor:
    return model.get_parameter(tensor.parameter).detach().view(-1)[tensor.start : tensor.stop].view(tensor.shape)


def set_weights(model: Model, weights: Mapping[str, Tensor]) -> None:
    for tensor in hf_tensors(model.config):
        if tensor.name in weights:
            view_of(model, tensor).copy_(weights[tensor.name])


def build_model(
    config: BertConfig,
    kernels: Kernels,
    weights: Mapping[str, Tensor],
    frozen: tuple[str, ...] = (),
    recompute: bool = False,
) -> Model:
    """With random weights where `weights` has none. Parameters whose names start with one of `frozen` do not train."""
    setting = DRAWS_WEIGHTS.set(any(tensor.name not in weights for tensor in hf_tensors(config)))
    try:
        model = (BertForPretraining if config.head.kind == "pretraining" else BertForTask)(config, kernels)
    finally:
        DRAWS_WEIGHTS.reset(setting)
    set_weights(model, weights)
    model.encoder.recompute = recompute and not frozen
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    return model


def write_model(folder: Path, config: BertConfig, weights: Mapping[str, Tensor | InParts]) -> int:
    """Returns the CRC-32 of the weights' file."""
    described = {**_describe_head(config.head), **_ARCHITECTURE, "initializer_range": INITIAL_DEVIATION}
    write_json(folder / CONFIG, described | {theirs: getattr(config, ours) for ours, theirs in _CONFIG_NAMES.items()})
    return write_tensors(folder / WEIGHTS, weights)
