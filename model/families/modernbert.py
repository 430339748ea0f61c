"""ModernBERT: LayerNorm before each branch, rotary positions, GeGLU, and mostly local attention (Warner et al., 2024).

A layer takes and returns the residual and the last branch apart, so that the next norm adds them in its own kernel.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertforge.files.errors import UserError
from bertforge.files.stored_settings import not_implemented, wrong_value
from bertforge.kernels.dropout.torch_op import dropout
from bertforge.kernels.fp8.scales import Matrix
from bertforge.kernels.linear import linear
from bertforge.kernels.rotary.torch_op import rotation_table
from bertforge.kernels.selection.self_check import PRE_NORM_OPERATIONS, Workload
from bertforge.kernels.sequences import Sequences
from bertforge.kernels.sets import Kernels
from bertforge.model.batch import Batch
from bertforge.model.config import Head, ModelConfig
from bertforge.model.encoder import Encoder, Layer
from bertforge.model.families.family import SHARED_NAMES, Family, Vocabulary, stock_classes
from bertforge.model.families.tensor_table import TOKENS, TensorTable
from bertforge.model.layers import (
    INITIAL_DEVIATION,
    AddNorm,
    GatedGelu,
    LayerNorm,
    Linear,
    LinearGelu,
    MaskedTokenHead,
    RotaryAttention,
    initial_weight,
)

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_ENGLISH_IDS = {"pad_id": 50283, "cls_id": 50281, "sep_id": 50282}  # what `transformers` assumes
_TRANSFORMED = ("features", "sequence", "choice", "tokens", "span")  # these heads go on from the masked-LM head's layer


@dataclass(frozen=True)
class ModernBertConfig(ModelConfig):
    """The defaults are those of `transformers`."""

    family: str = "modernbert"
    max_positions: int = 8192
    segments: int = 0
    dropout: float = 0.0  # of the embeddings, and within the MLP
    attention_dropout: float = 0.0  # of the attention weights, and of attention's output
    norm_eps: float = 1e-5
    window: int = 64  # a local layer sees so many tokens on each side
    global_every: int = 3
    global_theta: float = 160_000.0
    local_theta: float = 10_000.0

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(self.window if layer % self.global_every else None for layer in range(self.layers))

    @property
    def mlp_up_width(self) -> int:
        return 2 * self.intermediate

    @property
    def layer_input_width(self) -> int:
        return 2 * self.hidden

    @property
    def branch_deviation(self) -> float:
        """Of the matrices that end a branch: the sum of all branches is then as large at any depth."""
        return INITIAL_DEVIATION / math.sqrt(2 * self.layers)

    def workload(self, dtype: torch.dtype) -> Workload:
        own: dict[str, Any] = {"operations": PRE_NORM_OPERATIONS, "has_biases": False}
        window = self.window if any(self.windows) else None
        return dataclasses.replace(super().workload(dtype), window=window, **own)


class ModernBertLayer(Layer):
    def __init__(self, config: ModernBertConfig, kernels: Kernels, number: int) -> None:
        super().__init__()
        hidden, rate, self.dropout = config.hidden, config.attention_dropout, config.dropout
        # The first layer's input has just passed the embeddings' norm.
        self.attention_norm = AddNorm(hidden, config.norm_eps, kernels) if number else None
        self.attention = RotaryAttention(hidden, config.heads, rate, config.windows[number], kernels)
        self.attention_out = Linear(hidden, hidden, has_bias=False, deviation=config.branch_deviation)
        self.mlp_norm = AddNorm(hidden, config.norm_eps, kernels, branch_dropout=rate)
        self.mlp_up = GatedGelu(hidden, config.intermediate, kernels)
        self.mlp_down = Linear(config.intermediate, hidden, has_bias=False, deviation=config.branch_deviation)

    def forward(
        self, residual: Tensor, branch: Tensor | None, rotation: Tensor, rows: Sequences, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        residual, x = self.attention_norm(residual, branch) if self.attention_norm else (residual, residual)
        attended = self.attention(x, rows, rotation, kept)
        if kept is not None:  # after attention, no token affects another
            residual = residual.index_select(0, kept)
        residual, x = self.mlp_norm(residual, self.attention_out(attended))
        return residual, self.mlp_down(dropout(self.mlp_up(x), self.dropout if self.training else 0.0))


class _ObservedLayer(ModernBertLayer):
    def forward(
        self, residual: Tensor, branch: Tensor | None, rotation: Tensor, rows: Sequences, kept: Tensor | None = None
    ) -> tuple[Any, ...]:
        # Before the rotation, which belongs to the attention heads: relations cut the vectors up in another way.
        x = self.attention_norm(residual, branch)[1] if self.attention_norm else residual
        qkv = linear(x, self.attention.weight)
        return (qkv,) if kept is None else (qkv, super().forward(residual, branch, rotation, rows, kept))


class _Embeddings(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.tokens = initial_weight(config.vocab_size, config.hidden, config.padded_vocab_size - config.vocab_size)
        self.norm = LayerNorm(config.hidden, config.norm_eps, kernels, has_bias=False)

    def forward(self, batch: Batch) -> Tensor:
        return dropout(self.norm(F.embedding(batch.ids, self.tokens)), self.dropout if self.training else 0.0)


class ModernBertEncoder(Encoder):
    config: ModernBertConfig

    def __init__(self, config: ModernBertConfig, kernels: Kernels) -> None:
        super().__init__(config)
        self.embeddings = _Embeddings(config, kernels)
        self.layers = nn.ModuleList(ModernBertLayer(config, kernels, number) for number in range(config.layers))
        self.final_norm = AddNorm(config.hidden, config.norm_eps, kernels)

    def _rotations(self, batch: Batch) -> list[Tensor]:
        """For each layer."""
        config = self.config
        thetas = [config.local_theta if window else config.global_theta for window in config.windows]
        tables = {theta: rotation_table(batch.positions, config.hidden // config.heads, theta) for theta in set(thetas)}
        return [tables[theta] for theta in thetas]

    def states(self, batch: Batch) -> Iterator[Tensor]:
        yield (residual := self.embeddings(batch))
        branch = None
        for layer, rotation in zip(self.layers, self._rotations(batch), strict=True):
            residual, branch = self.run(layer, residual, branch, rotation, batch.sequences)
            yield self.finish((residual, branch)) if layer is self.layers[-1] else residual + branch

    def last_layer_inputs(self, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor, Sequences]:
        residual, branch, (*rotations, last) = self.embeddings(batch), None, self._rotations(batch)
        for layer, rotation in zip(self.layers, rotations, strict=False):
            residual, branch = self.run(layer, residual, branch, rotation, batch.sequences)
        return residual, branch, last, batch.sequences

    def matrices(self) -> Iterator[Matrix]:
        layer: Any
        for layer in self.layers:
            yield Matrix(layer.attention.weight, fed_by=layer.attention_norm.weight if layer.attention_norm else None)
            # In the last layer, the kept tokens are picked out in between.
            yield Matrix(layer.attention_out.weight, None if layer is self.layers[-1] else layer.attention.weight)
            yield Matrix(layer.mlp_up.weight, fed_by=layer.mlp_norm.weight)
            yield Matrix(layer.mlp_down.weight, fed_by=None if layer.dropout else layer.mlp_up.weight)

    def finish(self, output: tuple[Tensor, Tensor]) -> Tensor:
        return self.final_norm(*output)[1]


class _Transform(nn.Module):
    def __init__(self, config: ModernBertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.dense = LinearGelu(config.hidden, config.hidden, kernels, False, config.branch_deviation)
        self.norm = LayerNorm(config.hidden, config.norm_eps, kernels, has_bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.dense(x)[0])


def _whole_number(path: Path, stored: Mapping[str, Any], name: str, usual: int, least: int) -> int:
    if type(value := stored.get(name, usual)) is not int or value < least:
        raise wrong_value(path, name, value, f"a whole number from {least} up")
    return value


def _read_global_every(path: Path, stored: Mapping[str, Any], layers: int) -> int:
    """Version 5 lists each layer's kind. A list that the earlier versions could not express is refused."""
    if (kinds := stored.get("layer_types")) is None:
        return _whole_number(path, stored, "global_attn_every_n_layers", ModernBertConfig.global_every, least=1)
    for every in (ModernBertConfig.global_every, *range(1, layers + 1)):
        if kinds == [_LOCAL if layer % every else _GLOBAL for layer in range(layers)]:
            return every
    raise not_implemented(path, "layer_types", kinds)


def _read_theta(path: Path, stored: Mapping[str, Any], kind: str, old_name: str, usual: float) -> float:
    """Where both forms are there, that of version 5 counts."""
    every_kind = stored.get("rope_parameters") or {}
    own = (every_kind.get(kind) or {}) if isinstance(every_kind, dict) else None
    is_plain = isinstance(own, dict) and {*own} <= {"rope_type", "rope_theta"} and {*every_kind} <= {_GLOBAL, _LOCAL}
    if own is None or not is_plain or own.get("rope_type", "default") != "default":
        raise not_implemented(path, "rope_parameters", every_kind)
    name, theta = ("rope_theta", own["rope_theta"]) if "rope_theta" in own else (old_name, stored.get(old_name, usual))
    if type(theta) not in (int, float) or not 0 < theta < math.inf:
        raise wrong_value(path, name, theta, "a number above 0")
    return float(theta)


class ModernBert(Family):
    name, title = "modernbert", "ModernBERT"
    keys = ("window", "global_every", "global_theta", "local_theta")
    usual_dropout = 0.0
    after_last_qkv = ("{last}.attention_out", "{last}.mlp_", "encoder.final_norm")

    classes = stock_classes("ModernBert")
    config_names = SHARED_NAMES | {
        "dropout": "mlp_dropout",
        "attention_dropout": "attention_dropout",
        "norm_eps": "norm_eps",
        "cls_id": "cls_token_id",
        "sep_id": "sep_token_id",
        "pooling": "classifier_pooling",
    }
    architecture: Mapping[str, Any] = {
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
        "decoder_bias": True,
        "tie_word_embeddings": True,
    }
    other_settings = (
        *("local_attention", "global_attn_every_n_layers", "layer_types"),
        *("global_rope_theta", "local_rope_theta", "rope_parameters"),
        *("embedding_dropout", "initializer_cutoff_factor", "deterministic_flash_attn", "reference_compile"),
        *("sparse_prediction", "sparse_pred_ignore_index", "repad_logits_with_grad"),
        # Published files have these, and `transformers` reads none of them.
        *("layer_norm_eps", "position_embedding_type", "causal_mask"),
    )

    prefix, layer_prefix = "model.", "layers."
    encoder_parts = ("embeddings.", "layers.", "final_norm.")
    tied: Mapping[str, str] = {"model.embeddings.tok_embeddings.weight": "decoder.weight"}

    def new_config(self, vocabulary: Vocabulary, **sizes: Any) -> ModelConfig:
        ids: dict[str, Any] = {"pad_id": vocabulary.pad, "cls_id": vocabulary.cls, "sep_id": vocabulary.sep}
        return ModernBertConfig(vocabulary.size, **sizes, **ids, pooling="mean")  # as released

    def with_vocabulary(self, config: ModelConfig, vocabulary: Vocabulary) -> ModelConfig:
        return dataclasses.replace(super().with_vocabulary(config, vocabulary), pad_id=vocabulary.pad)

    def read_config(self, path: Path, stored: Mapping[str, Any], **values: Any) -> ModelConfig:
        if values.get("pooling", "cls") not in ("cls", "mean"):
            raise not_implemented(path, "classifier_pooling", values["pooling"])
        if values["hidden"] // values["heads"] % 2:
            raise wrong_value(path, "hidden_size", values["hidden"], "an even multiple of num_attention_heads")
        unsaid = {ours: index for ours, index in _ENGLISH_IDS.items() if self.config_names[ours] not in stored}
        usual, values = ModernBertConfig, values | unsaid
        return ModernBertConfig(
            **values,
            window=_whole_number(path, stored, "local_attention", 2 * usual.window, least=2) // 2,
            global_every=_read_global_every(path, stored, values["layers"]),
            global_theta=_read_theta(path, stored, _GLOBAL, "global_rope_theta", usual.global_theta),
            local_theta=_read_theta(path, stored, _LOCAL, "local_rope_theta", usual.local_theta),
        )

    def describe(self, config: ModelConfig) -> dict[str, Any]:
        """In the released form, which `transformers` 4.48 and 5 both read."""
        assert isinstance(config, ModernBertConfig)
        return super().describe(config) | {
            "local_attention": 2 * config.window,
            "global_attn_every_n_layers": config.global_every,
            "global_rope_theta": float(config.global_theta),
            "local_rope_theta": float(config.local_theta),
            "embedding_dropout": config.dropout,
            "classifier_dropout": self.output_dropout(config),
            "bos_token_id": config.cls_id,
            "eos_token_id": config.sep_id,
        }

    def check(self, config: ModelConfig) -> None:
        if config.hidden // config.heads % 2:
            raise UserError(
                f"model.hidden={config.hidden} and model.heads={config.heads} give attention heads of an odd width, "
                "but rotary positions turn dimensions in pairs. Change either."
            )

    def encoder(self, config: ModelConfig, kernels: Kernels) -> Encoder:
        assert isinstance(config, ModernBertConfig)
        return ModernBertEncoder(config, kernels)

    def observed_layer(self, config: ModelConfig, kernels: Kernels) -> Layer:
        assert isinstance(config, ModernBertConfig)
        return _ObservedLayer(config, kernels, config.layers - 1)

    def masked_token_head(self, config: ModelConfig, kernels: Kernels, tokens: nn.Parameter) -> MaskedTokenHead:
        assert isinstance(config, ModernBertConfig)
        transform = _Transform(config, kernels)
        return MaskedTokenHead(transform.dense, transform.norm, tokens, config.vocab_size)

    def transform(self, config: ModelConfig, kernels: Kernels) -> nn.Module | None:
        assert isinstance(config, ModernBertConfig)
        return _Transform(config, kernels) if config.head.kind in _TRANSFORMED else None

    def output(self, config: ModelConfig) -> Linear:
        inputs = config.head.inputs(config.hidden)
        return Linear(inputs, config.head.outputs, deviation=inputs**-0.5)

    def output_dropout(self, config: ModelConfig) -> float:
        return config.classifier_dropout or 0.0

    def tensors(self, config: ModelConfig) -> TensorTable:
        hidden, table = config.hidden, TensorTable()
        table.add("model.embeddings.tok_embeddings.weight", TOKENS, config.vocab_size, hidden)
        table.add("model.embeddings.norm.weight", "encoder.embeddings.norm.weight", hidden)
        for layer in range(config.layers):
            theirs, ours = f"model.layers.{layer}", f"encoder.layers.{layer}"
            if layer:
                table.add(f"{theirs}.attn_norm.weight", f"{ours}.attention_norm.weight", hidden)
            table.add(f"{theirs}.attn.Wqkv.weight", f"{ours}.attention.weight", 3 * hidden, hidden)
            table.add(f"{theirs}.attn.Wo.weight", f"{ours}.attention_out.weight", hidden, hidden)
            table.add(f"{theirs}.mlp_norm.weight", f"{ours}.mlp_norm.weight", hidden)
            table.add(f"{theirs}.mlp.Wi.weight", f"{ours}.mlp_up.weight", config.mlp_up_width, hidden)
            table.add(f"{theirs}.mlp.Wo.weight", f"{ours}.mlp_down.weight", hidden, config.intermediate)
        table.add("model.final_norm.weight", "encoder.final_norm.weight", hidden)

        if config.head.predicts_masks:
            table.add("head.dense.weight", "masked_token.transform.weight", hidden, hidden)
            table.add("head.norm.weight", "masked_token.norm.weight", hidden)
            table.add("decoder.bias", "masked_token.bias", config.vocab_size)
        elif config.head.kind in _TRANSFORMED:
            table.add("head.dense.weight", "transform.dense.weight", hidden, hidden)
            table.add("head.norm.weight", "transform.norm.weight", hidden)
        return table

    def output_name(self, head: Head) -> str:
        return "classifier"
