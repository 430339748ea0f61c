"""The paper's encoder: post-LayerNorm, learned positions, exact GELU.

Every parameter is used only by the module that owns it, because ZeRO-3 gathers parameters module by module.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertforge.kernels.backend import Kernels
from bertforge.kernels.dropout import dropout
from bertforge.kernels.sequences import Sequences
from bertforge.model.batch import Batch
from bertforge.model.config import BertConfig

INITIAL_DEVIATION = 0.02


def initial_weight(rows: int, columns: int) -> nn.Parameter:
    """A normal distribution cut off at two deviations, as in Google's code."""
    limit = 2 * INITIAL_DEVIATION
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(rows, columns), std=INITIAL_DEVIATION, a=-limit, b=limit))


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = initial_weight(outputs, inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.eps, self.kernels = config.norm_eps, kernels
        self.scale = nn.Parameter(torch.ones(config.hidden))
        self.shift = nn.Parameter(torch.zeros(config.hidden))

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.scale, self.shift, self.eps)


class ProjectAddNorm(nn.Module):
    """LayerNorm(dropout(Dense(x)) + residual), with all but the matrix product in one kernel."""

    def __init__(self, inputs: int, config: BertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        self.weight = initial_weight(config.hidden, inputs)
        self.bias = nn.Parameter(torch.zeros(config.hidden))
        self.scale = nn.Parameter(torch.ones(config.hidden))
        self.shift = nn.Parameter(torch.zeros(config.hidden))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        rate = self.config.dropout if self.training else 0.0
        projected = F.linear(x, self.weight)
        return self.kernels.layer_norm(
            projected, self.scale, self.shift, self.config.norm_eps, self.bias, rate, residual
        )


class Embeddings(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.tokens = initial_weight(config.vocab_size, config.hidden)
        self.positions = initial_weight(config.max_positions, config.hidden)
        self.segments = initial_weight(config.segments, config.hidden)
        self.norm = Norm(config, kernels)

    def forward(self, batch: Batch) -> Tensor:
        # A product, not a look-up: the look-up's backward pass adds thousands of rows into each segment's, which on a
        # GPU is serial and on a CPU is done in bf16.
        segments = (batch.segments[:, None] == torch.arange(self.config.segments, device=batch.ids.device)).to(
            self.segments.dtype
        )
        x = F.embedding(batch.ids, self.tokens) + F.embedding(batch.positions, self.positions)
        return dropout(
            self.norm(torch.addmm(x, segments, self.segments)), self.config.dropout if self.training else 0.0
        )


class Layer(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        self.qkv = Dense(config.hidden, 3 * config.hidden)
        self.attention_out = ProjectAddNorm(config.hidden, config, kernels)
        self.expand = Dense(config.hidden, config.intermediate)
        self.contract = ProjectAddNorm(config.intermediate, config, kernels)

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.config.heads, self.config.head_dim))
        attended = self.kernels.attention(qkv, sequences, self.config.attention_dropout if self.training else 0.0)
        x = self.attention_out(attended.flatten(1), residual=x)
        return self.contract(F.gelu(self.expand(x)), residual=x)


class Encoder(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels) -> None:
        super().__init__()
        self.embeddings = Embeddings(config, kernels)
        self.layers = nn.ModuleList(Layer(config, kernels) for _ in range(config.layers))

    def forward(self, batch: Batch) -> Tensor:
        """[tokens, hidden]"""
        x = self.embeddings(batch)
        for layer in self.layers:
            x = layer(x, batch.sequences)
        return x
