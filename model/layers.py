"""The layers that the encoder and its heads are made of. They compute with a set of `Kernels`."""

import dataclasses
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from bertforge.kernels.linear import linear
from bertforge.kernels.sequences import Sequences
from bertforge.kernels.sets import Kernels

INITIAL_DEVIATION = 0.02
DRAWS_WEIGHTS = ContextVar("draws_weights", default=True)  # which takes longer than loading them


def initial_weight(rows: int, columns: int, padding_rows: int = 0) -> nn.Parameter:
    """A normal distribution cut off at two deviations, as in Google's code."""
    limit = 2 * INITIAL_DEVIATION
    weight = torch.zeros(rows + padding_rows, columns)
    if DRAWS_WEIGHTS.get():
        nn.init.trunc_normal_(weight[:rows], std=INITIAL_DEVIATION, a=-limit, b=limit)
    return nn.Parameter(weight)


class _LinearParameters(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = initial_weight(outputs, inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))


class Linear(_LinearParameters):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class SelfAttention(_LinearParameters):
    """Q, K and V in one product, and then attention. It also hands x back, to be used as the residual."""

    def __init__(self, hidden: int, heads: int, dropout: float, kernels: Kernels) -> None:
        super().__init__(hidden, 3 * hidden)
        self.heads, self.dropout, self.kernels = heads, dropout, kernels

    def forward(self, x: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        dropout = self.dropout if self.training else 0.0
        return self.kernels.attend(x, self.weight, self.bias, sequences, self.heads, dropout)


class LinearGelu(_LinearParameters):
    """GELU(linear(x)). It also hands x back, to be used as the residual."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__(inputs, outputs)
        self.kernels = kernels

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernels.expand(x, self.weight, self.bias)


@dataclasses.dataclass(frozen=True)
class Deferred:
    """`residual + dropout(linear(x))`, not yet computed: the LayerNorm that takes it fuses all of that with itself."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    dropout: float
    residual: Tensor | None = None

    def __radd__(self, residual: Tensor) -> "Deferred":
        return dataclasses.replace(self, residual=residual)


class LinearDropout(_LinearParameters):
    """dropout(linear(x)), to be added to a residual and given to a LayerNorm."""

    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__(inputs, outputs)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Deferred:
        return Deferred(x, self.weight, self.bias, self.dropout if self.training else 0.0)


class LayerNorm(nn.Module):
    def __init__(self, hidden: int, eps: float, kernels: Kernels) -> None:
        super().__init__()
        self.eps, self.kernels = eps, kernels
        self.weight = nn.Parameter(torch.ones(hidden))
        self.bias = nn.Parameter(torch.zeros(hidden))

    def forward(self, x: Tensor | Deferred) -> Tensor:
        norm = (self.weight, self.bias, self.eps)
        if not isinstance(x, Deferred):
            return self.kernels.layer_norm(x, *norm)
        assert x.residual is not None
        return self.kernels.project_add_norm(x.x, x.weight, x.bias, x.dropout, x.residual, *norm)


def use_kernels(model: nn.Module, kernels: Kernels) -> None:
    """A generator keeps its own: these were tuned and checked on the shapes of the model beside it."""
    for name, module in model.named_modules():
        if not name.startswith("generator") and isinstance(vars(module).get("kernels"), Kernels):
            module.kernels = kernels
