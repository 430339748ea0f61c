"""The operations that the model and LAMB use, as a set. Inputs are [tokens, width]; weights are as in `F.linear`.

`attend` and `expand` start a residual branch, and hand their input back. The branch must add that copy and not the
input itself, so that the backward pass can sum the two gradients inside a matrix product.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from bertforge.kernels.add_norm.torch_op import add_norm, reference_add_norm
from bertforge.kernels.attention.torch_op import attend, reference_attend, reference_rotary_attend, rotary_attend
from bertforge.kernels.cross_entropy.torch_op import cross_entropy, reference_cross_entropy
from bertforge.kernels.fp8.product import Casts
from bertforge.kernels.fp8.torch_op import cast, transpose
from bertforge.kernels.geglu.torch_op import gated_expand, reference_gated_expand
from bertforge.kernels.gelu.torch_op import expand, reference_expand
from bertforge.kernels.lamb.torch_op import LambStep, lamb, reference_lamb
from bertforge.kernels.layer_norm.torch_op import (
    layer_norm,
    project_add_norm,
    reference_layer_norm,
    reference_project_add_norm,
)
from bertforge.kernels.sequences import Sequences

_PLAIN_CASTS = Casts(cast, transpose)


@dataclass(frozen=True)
class Kernels:
    """The operations' names are stored in tuning.json."""

    name: str
    # (x, QKV weight, QKV bias, sequences, heads, dropout) -> (self-attention within each sequence, x)
    attend: Callable[[Tensor, Tensor, Tensor, Sequences, int, float], tuple[Tensor, Tensor]]
    # (x, weight, bias) -> (GELU(linear(x)), x)
    expand: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
    # (x, weight, bias, dropout, residual, norm weight, norm bias, eps) -> LayerNorm(dropout(linear(x)) + residual)
    project_add_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor, Tensor, Tensor, float], Tensor]
    # (x, weight, bias, eps) -> LayerNorm(x)
    layer_norm: Callable[[Tensor, Tensor, Tensor | None, float], Tensor]
    # (logits, targets) -> (each row's loss in fp32, each row's likeliest class)
    cross_entropy: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    lamb: Callable[[LambStep], None]
    # (x, QKV weight, sequences, heads, dropout, a `rotation_table`, window, kept) -> self-attention with rotary
    # positions, over |i - j| <= window, or over the whole sequence if that is None; of the tokens `kept`, or of all
    rotary_attend: Callable[[Tensor, Tensor, Sequences, int, float, Tensor, int | None, Tensor | None], Tensor]
    # (residual, branch, dropout, norm weight, eps) -> (total, LayerNorm(total)); total = residual + dropout(branch)
    add_norm: Callable[[Tensor, Tensor | None, float, Tensor, float], tuple[Tensor, Tensor]]
    # (x, weight) -> GELU(first half) * second half, of linear(x)
    gated_expand: Callable[[Tensor, Tensor], Tensor]
    # For the operands of FP8 products that no other kernel has cast
    fp8: Casts = _PLAIN_CASTS


# For CPUs, and for GPUs on which Triton does not run. Triton's set is in triton_set.py, so that it is imported late.
TORCH = Kernels(
    "torch", attend, expand, project_add_norm, layer_norm, cross_entropy, lamb, rotary_attend, add_norm, gated_expand
)
# Each operation as its definition: slow, and in any precision. From the same seed it draws Triton's dropout masks.
REFERENCE = Kernels(
    "reference",
    reference_attend,
    reference_expand,
    reference_project_add_norm,
    reference_layer_norm,
    reference_cross_entropy,
    reference_lamb,
    reference_rotary_attend,
    reference_add_norm,
    reference_gated_expand,
)
