"""The kernels in plain PyTorch, for CPUs and for GPUs on which Triton does not run."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from bertforge.kernels import attention_torch
from bertforge.kernels.cross_entropy_torch import cross_entropy
from bertforge.kernels.dropout import dropout as drop
from bertforge.kernels.interface import Kernels
from bertforge.kernels.lamb import lamb
from bertforge.kernels.linear import linear
from bertforge.kernels.sequences import Sequences


def attend(
    x: Tensor, weight: Tensor, bias: Tensor, sequences: Sequences, heads: int, dropout: float,
    attention: Callable[[Tensor, Sequences, float], Tensor] = attention_torch.attention,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return attention(linear(x, weight, bias).unflatten(1, (3, heads, -1)), sequences, dropout).flatten(1), x


def expand(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return F.gelu(linear(x, weight, bias)), x


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[1:], scale, shift, eps)


def project_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor, dropout: float, residual: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> Tensor:
    return layer_norm(drop(linear(x, weight, bias), dropout) + residual, scale, shift, eps)


TORCH = Kernels("torch", attend, expand, project_add_norm, layer_norm, cross_entropy, lamb)
