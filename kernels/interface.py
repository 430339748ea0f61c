"""What training asks of a set of kernels. Inputs are [tokens, width], and weights are laid out as in `F.linear`.

An operation that starts a residual branch also hands its input back. The branch must add that copy and not the input
itself, so that the backward pass can sum the two gradients inside a matrix product.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from bertforge.kernels.lamb import LambStep
from bertforge.kernels.sequences import Sequences

IGNORED = -1  # a target with no loss


@dataclass(frozen=True)
class Kernels:
    name: str
    # (x, QKV weight, QKV bias, sequences, heads, dropout) -> (self-attention within each sequence, x)
    attend: Callable[[Tensor, Tensor, Tensor, Sequences, int, float], tuple[Tensor, Tensor]]
    # (x, weight, bias) -> (GELU(linear(x)), x)
    expand: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    # (x, weight, bias, dropout, residual, scale, shift, eps) -> LayerNorm(dropout(linear(x)) + residual)
    project_add_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor, Tensor, Tensor, float], Tensor]
    # (x, scale, shift, eps) -> LayerNorm(x)
    layer_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    # (logits, targets) -> (each row's loss in fp32, each row's likeliest class)
    cross_entropy: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    lamb: Callable[[LambStep], None]
