"""The Triton kernels, joined to the matrix products around them, which stay with cuBLAS."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bertforge.kernels import gelu_triton
from bertforge.kernels.attention_tiles import TileSet
from bertforge.kernels.attention_triton import attention
from bertforge.kernels.cross_entropy_triton import cross_entropy
from bertforge.kernels.interface import Kernels
from bertforge.kernels.lamb_triton import lamb
from bertforge.kernels.layer_norm_triton import PER_THREAD, layer_norm
from bertforge.kernels.linear import linear, sum_of, weight_gradient
from bertforge.kernels.sequences import Sequences


class _Branch(torch.autograd.Function):
    """(linear(x), x). The bias gets no gradient here: the kernel that follows sums it on the way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.total = sum_of(weight)
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return F.linear(x, weight, bias), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_residual: Tensor | None) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        # In place, which saves three passes over the rows: by now nothing else needs d_residual.
        d_x = d_out @ weight if d_residual is None else d_residual.addmm_(d_out, weight)
        return d_x, weight_gradient(ctx.total, d_out, x), None


def attend(
    x: Tensor, weight: Tensor, bias: Tensor, sequences: Sequences, heads: int, dropout: float,
    tiles: TileSet | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    qkv, residual = _Branch.apply(x, weight, bias.detach())
    return attention(qkv.unflatten(1, (3, heads, -1)), sequences, dropout, bias, tiles).flatten(1), residual


def expand(x: Tensor, weight: Tensor, bias: Tensor, rows: int = gelu_triton.ROWS) -> tuple[Tensor, Tensor]:
    projected, residual = _Branch.apply(x, weight, None)
    return gelu_triton.bias_gelu(projected, bias, rows), residual


def project_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor, dropout: float, residual: Tensor, scale: Tensor, shift: Tensor, eps: float,
    per_thread: int = PER_THREAD,
) -> Tensor:  # fmt: skip
    return layer_norm(linear(x, weight), scale, shift, eps, bias, dropout, residual, per_thread)


TRITON = Kernels("triton", attend, expand, project_add_norm, layer_norm, cross_entropy, lamb)
