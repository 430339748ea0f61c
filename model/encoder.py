"""The paper's encoder: post-LayerNorm, learned positions, exact GELU.

Every parameter is used only by the module that owns it, because ZeRO-3 gathers parameters module by module.
"""

from collections.abc import Iterator
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bertforge.kernels.dropout.torch_op import dropout
from bertforge.kernels.linear import linear
from bertforge.kernels.sequences import Sequences
from bertforge.kernels.sets import Kernels
from bertforge.model.batch import Batch
from bertforge.model.config import BertConfig

INITIAL_DEVIATION = 0.02
DRAWS_WEIGHTS = ContextVar("draws_weights", default=True)  # which takes longer than loading them


def initial_weight(rows: int, columns: int, padding_rows: int = 0) -> nn.Parameter:
    """A normal distribution cut off at two deviations, as in Google's code."""
    limit = 2 * INITIAL_DEVIATION
    weight = torch.zeros(rows + padding_rows, columns)
    if DRAWS_WEIGHTS.get():
        nn.init.trunc_normal_(weight[:rows], std=INITIAL_DEVIATION, a=-limit, b=limit)
    return nn.Parameter(weight)


class Affine(nn.Module):
    """The parameters of a dense layer."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = initial_weight(outputs, inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))


class Dense(Affine):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class SelfAttention(Affine):
    """Q, K and V in one product, then attention. Returns that and the residual to go with it."""

    def __init__(self, config: BertConfig, kernels: Kernels) -> None:
        super().__init__(config.hidden, 3 * config.hidden)
        self.config, self.kernels = config, kernels

    def forward(self, x: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        rate = self.config.attention_dropout if self.training else 0.0
        return self.kernels.attend(x, self.weight, self.bias, sequences, self.config.heads, rate)


class Expand(Affine):
    """GELU(Dense(x)). Returns that and the residual to go with it."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__(inputs, outputs)
        self.kernels = kernels

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernels.expand(x, self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.eps, self.kernels = config.norm_eps, kernels
        self.scale = nn.Parameter(torch.ones(config.hidden))
        self.shift = nn.Parameter(torch.zeros(config.hidden))

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.scale, self.shift, self.eps)


class ProjectAddNorm(Affine):
    """LayerNorm(dropout(Dense(x)) + residual)"""

    def __init__(self, inputs: int, config: BertConfig, kernels: Kernels) -> None:
        super().__init__(inputs, config.hidden)
        self.config, self.kernels = config, kernels
        self.scale = nn.Parameter(torch.ones(config.hidden))
        self.shift = nn.Parameter(torch.zeros(config.hidden))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        rate, eps = self.config.dropout if self.training else 0.0, self.config.norm_eps
        return self.kernels.project_add_norm(x, self.weight, self.bias, rate, residual, self.scale, self.shift, eps)


class Embeddings(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.tokens = initial_weight(config.vocab_size, config.hidden, config.padded_vocab_size - config.vocab_size)
        self.positions = initial_weight(config.max_positions, config.hidden)
        self.segments = initial_weight(config.segments, config.hidden)
        self.norm = Norm(config, kernels)

    def forward(self, batch: Batch) -> Tensor:
        # A product, not a look-up, whose backward pass would add thousands of rows one by one into each segment's.
        one_hot = batch.segments[:, None] == torch.arange(self.config.segments, device=batch.ids.device)
        x = F.embedding(batch.ids, self.tokens) + one_hot.to(self.segments.dtype) @ self.segments
        x = self.norm(x + F.embedding(batch.positions, self.positions))
        return dropout(x, self.config.dropout if self.training else 0.0)


class Layer(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.attention = SelfAttention(config, kernels)
        self.attention_out = ProjectAddNorm(config.hidden, config, kernels)
        self.expand = Expand(config.hidden, config.intermediate, kernels)
        self.contract = ProjectAddNorm(config.intermediate, config, kernels)

    def forward(self, x: Tensor, sequences: Sequences, rows: Tensor | None = None) -> Tensor:
        attended, residual = self.attention(x, sequences)
        if rows is not None:  # after attention, no row affects another
            attended, residual = attended.index_select(0, rows), residual.index_select(0, rows)
        x = self.attention_out(attended, residual)
        return self.contract(*self.expand(x))


class Encoder(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.embeddings = Embeddings(config, kernels)
        self.layers = nn.ModuleList(Layer(config, kernels) for _ in range(config.layers))
        self.recompute = False  # keep only each layer's input, and run the layer again in the backward pass

    def _run(self, layer: nn.Module, x: Tensor, sequences: Sequences, rows: Tensor | None = None) -> Tensor:
        if self.recompute and self.training:
            # Reentrant, because the other kind keeps weights whose memory ZeRO-3 has meanwhile released.
            return checkpoint(layer, x, sequences, rows, use_reentrant=True)
        return layer(x, sequences, rows)

    def states(self, batch: Batch) -> Iterator[Tensor]:
        """[tokens, hidden]: the embeddings, and then each layer's output."""
        yield (x := self.embeddings(batch))
        for layer in self.layers:
            yield (x := self._run(layer, x, batch.sequences))

    def forward(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """[tokens, hidden], or only those `rows` of it, which spares the last layer most of its work on the others."""
        x = self.embeddings(batch)
        for layer in self.layers:
            x = self._run(layer, x, batch.sequences, rows if layer is self.layers[-1] else None)
        return x


def use_kernels(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("kernels"), Kernels):
            module.kernels = kernels  # type: ignore[assignment]
