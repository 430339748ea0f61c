"""The paper's BERT: LayerNorm after each residual sum, learned positions, exact GELU (Devlin et al., 2018)."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertforge.files.stored_settings import not_implemented
from bertforge.kernels.dropout.torch_op import dropout
from bertforge.kernels.fp8.scales import Matrix
from bertforge.kernels.linear import linear
from bertforge.kernels.sequences import Sequences
from bertforge.kernels.sets import Kernels
from bertforge.model.batch import Batch
from bertforge.model.config import Head, ModelConfig
from bertforge.model.encoder import Encoder, Layer
from bertforge.model.families.family import SHARED_NAMES, Family, Vocabulary, stock_classes
from bertforge.model.families.tensor_table import POSITIONS, TOKENS, TensorTable
from bertforge.model.layers import (
    ActivatedLinear,
    LayerNorm,
    Linear,
    LinearDropout,
    LinearGelu,
    MaskedTokenHead,
    SelfAttention,
    initial_weight,
)


class BertLayer(Layer):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.attention = SelfAttention(config.hidden, config.heads, config.attention_dropout, kernels)
        self.attention_out = LinearDropout(config.hidden, config.hidden, config.dropout)
        self.attention_norm = LayerNorm(config.hidden, config.norm_eps, kernels)
        self.mlp_up = LinearGelu(config.hidden, config.intermediate, kernels)
        self.mlp_down = LinearDropout(config.intermediate, config.hidden, config.dropout)
        self.mlp_norm = LayerNorm(config.hidden, config.norm_eps, kernels)

    def forward(self, x: Tensor, sequences: Sequences, kept: Tensor | None = None) -> Tensor:
        attended, residual = self.attention(x, sequences)
        if kept is not None:  # after attention, no token affects another
            attended, residual = attended.index_select(0, kept), residual.index_select(0, kept)
        # attention_out and mlp_down return a Deferred: the norm after each computes it, and the sum, in one kernel.
        x = self.attention_norm(residual + self.attention_out(attended))
        activated, residual = self.mlp_up(x)
        return self.mlp_norm(residual + self.mlp_down(activated))


class _ObservedLayer(BertLayer):
    def forward(self, x: Tensor, sequences: Sequences, kept: Tensor | None = None) -> tuple[Tensor, ...]:  # type: ignore[override]
        # A product of its own, as the fused attention shows neither its input nor that input's gradient.
        qkv = linear(x, self.attention.weight, self.attention.bias)
        return (qkv,) if kept is None else (qkv, super().forward(x, sequences, kept))


def look_up(batch: Batch, tokens: Tensor, positions: Tensor, segments: Tensor) -> Tensor:
    # A product, not a look-up, whose backward pass would add thousands of rows one by one into each segment's.
    one_hot = batch.segments[:, None] == torch.arange(len(segments), device=batch.ids.device)
    x = F.embedding(batch.ids, tokens) + (one_hot.to(segments.dtype) @ segments if len(segments) > 1 else segments)
    return x + F.embedding(batch.positions, positions)


class Embeddings(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels, position_rows: int) -> None:
        super().__init__()
        self.config, width = config, config.embedding_width
        self.tokens = initial_weight(config.vocab_size, width, config.padded_vocab_size - config.vocab_size)
        self.positions = initial_weight(position_rows, width)
        self.segments = initial_weight(config.segments, width)
        self.norm = LayerNorm(width, config.norm_eps, kernels)

    @property
    def tables(self) -> tuple[nn.Parameter, nn.Parameter, nn.Parameter]:
        return self.tokens, self.positions, self.segments

    def before_norm(self, batch: Batch) -> Tensor:
        return look_up(batch, *self.tables)

    def forward(self, batch: Batch) -> Tensor:
        return dropout(self.norm(self.before_norm(batch)), self.config.dropout if self.training else 0.0)


class BertEncoder(Encoder):
    embeddings: Embeddings

    def __init__(self, config: ModelConfig, kernels: Kernels, embeddings: Embeddings) -> None:
        super().__init__(config)
        self.embeddings = embeddings
        self.projection = Linear(config.embedding_size, config.hidden) if config.embedding_size else None
        self.layers = nn.ModuleList(BertLayer(config, kernels) for _ in range(config.layers))

    def _embed(self, batch: Batch) -> Tensor:
        x = self.embeddings(batch)
        return self.projection(x) if self.projection else x

    def states(self, batch: Batch) -> Iterator[Tensor]:
        yield (x := self._embed(batch))
        for layer in self.layers:
            yield (x := self.run(layer, x, batch.sequences))

    def last_layer_inputs(self, batch: Batch) -> tuple[Tensor, Sequences]:
        x = self._embed(batch)
        for layer in list(self.layers)[:-1]:
            x = self.run(layer, x, batch.sequences)
        return x, batch.sequences

    def matrices(self) -> Iterator[Matrix]:
        layer: Any
        last_norm = None
        for layer in self.layers:
            yield Matrix(layer.attention.weight, fed_by=last_norm)
            # In the last layer, the kept tokens are picked out in between.
            yield Matrix(layer.attention_out.weight, None if layer is self.layers[-1] else layer.attention.weight)
            yield Matrix(layer.mlp_up.weight, fed_by=layer.attention_norm.weight)
            yield Matrix(layer.mlp_down.weight, fed_by=layer.mlp_up.weight)
            last_norm = layer.mlp_norm.weight


class Bert(Family):
    name, title = "bert", "BERT"
    has_pair_head = True
    after_last_qkv = ("{last}.attention_out", "{last}.attention_norm", "{last}.mlp_")

    classes = stock_classes("Bert") | {"pretraining": "BertForPreTraining"}
    other_classes: tuple[str, ...] = ("BertForMaskedLM", "BertForNextSentencePrediction", "BertLMHeadModel")
    config_names = SHARED_NAMES | {
        "segments": "type_vocab_size",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "norm_eps": "layer_norm_eps",
    }
    architecture: Mapping[str, Any] = {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "tie_word_embeddings": True,
    }
    other_settings: tuple[str, ...] = ("embedding_size",)

    prefix, layer_prefix = "bert.", "encoder.layer."
    encoder_parts = ("embeddings.", "embeddings_project.", "encoder.", "pooler.")
    tied: Mapping[str, str] = {
        "bert.embeddings.word_embeddings.weight": "cls.predictions.decoder.weight",
        "cls.predictions.bias": "cls.predictions.decoder.bias",
    }

    def new_config(self, vocabulary: Vocabulary, **sizes: Any) -> ModelConfig:
        return ModelConfig(vocabulary.size, **sizes, segments=vocabulary.segments, pad_id=vocabulary.pad)

    def read_config(self, path: Path, stored: Mapping[str, Any], **values: Any) -> ModelConfig:
        if stored.get("embedding_size") not in (None, values["hidden"]):
            raise not_implemented(path, "embedding_size", stored["embedding_size"])
        return ModelConfig(**values, family=self.name)

    def with_head(self, config: ModelConfig, head: Head) -> ModelConfig:
        # The same encoder, under the name for which `transformers` has that head.
        return dataclasses.replace(config, head=head, family="electra" if head.kind == "detection" else self.name)

    def position_rows(self, config: ModelConfig) -> int:
        return config.max_positions

    def encoder(self, config: ModelConfig, kernels: Kernels) -> BertEncoder:
        return BertEncoder(config, kernels, Embeddings(config, kernels, self.position_rows(config)))

    def observed_layer(self, config: ModelConfig, kernels: Kernels) -> Layer:
        return _ObservedLayer(config, kernels)

    def masked_token_head(self, config: ModelConfig, kernels: Kernels, tokens: nn.Parameter) -> MaskedTokenHead:
        transform = LinearGelu(config.hidden, config.embedding_width, kernels)
        norm = LayerNorm(config.embedding_width, config.norm_eps, kernels)
        return MaskedTokenHead(transform, norm, tokens, config.vocab_size)

    def pooler(self, config: ModelConfig) -> nn.Module | None:
        has_one = config.head.is_pooled or config.head.predicts_masks
        return ActivatedLinear(config.hidden, torch.tanh) if has_one else None

    def output_dropout(self, config: ModelConfig) -> float:
        if config.head.kind == "span":
            return 0.0
        return config.dropout if config.classifier_dropout is None else config.classifier_dropout

    def tensors(self, config: ModelConfig) -> TensorTable:
        hidden, embedding, table = config.hidden, config.embedding_width, TensorTable()
        theirs = f"{self.prefix}embeddings"
        table.add(f"{theirs}.word_embeddings.weight", TOKENS, config.vocab_size, embedding)
        table.add(f"{theirs}.position_embeddings.weight", POSITIONS, self.position_rows(config), embedding)
        table.add(f"{theirs}.token_type_embeddings.weight", "encoder.embeddings.segments", config.segments, embedding)
        table.norm(f"{theirs}.LayerNorm", "encoder.embeddings.norm", embedding)
        if config.embedding_size:
            table.linear(f"{theirs}_project", "encoder.projection", hidden, embedding)

        for layer in range(config.layers):
            theirs, ours = f"{self.prefix}{self.layer_prefix}{layer}", f"encoder.layers.{layer}"
            for part, role in enumerate(("query", "key", "value")):
                table.linear(f"{theirs}.attention.self.{role}", f"{ours}.attention", hidden, hidden, part)
            table.linear(f"{theirs}.attention.output.dense", f"{ours}.attention_out", hidden, hidden)
            table.norm(f"{theirs}.attention.output.LayerNorm", f"{ours}.attention_norm", hidden)
            table.linear(f"{theirs}.intermediate.dense", f"{ours}.mlp_up", config.intermediate, hidden)
            table.linear(f"{theirs}.output.dense", f"{ours}.mlp_down", hidden, config.intermediate)
            table.norm(f"{theirs}.output.LayerNorm", f"{ours}.mlp_norm", hidden)
        self.add_head_tensors(table, config)
        return table

    def add_head_tensors(self, table: TensorTable, config: ModelConfig) -> None:
        if config.head.is_pooled or config.head.predicts_masks:
            table.linear("bert.pooler.dense", "pooler", config.hidden, config.hidden)
        if config.head.predicts_masks:
            add_masked_token_tensors(table, config)
            table.linear("cls.seq_relationship", "next_sentence", 2, config.hidden)

    def output_name(self, head: Head) -> str:
        return "qa_outputs" if head.kind == "span" else "classifier"


def add_masked_token_tensors(table: TensorTable, config: ModelConfig) -> None:
    table.linear("cls.predictions.transform.dense", "masked_token.transform", config.embedding_width, config.hidden)
    table.norm("cls.predictions.transform.LayerNorm", "masked_token.norm", config.embedding_width)
    table.add("cls.predictions.bias", "masked_token.bias", config.vocab_size)
