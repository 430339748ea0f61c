"""LayerNorm in plain PyTorch, alone or with what comes before it, and the references that it is checked against."""

import torch.nn.functional as F
from torch import Tensor

from bertforge.kernels.dropout.torch_op import DropoutDraw, feature_mask
from bertforge.kernels.dropout.torch_op import dropout as drop
from bertforge.kernels.linear import linear


def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[1:], scale, shift, eps)


def project_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor, dropout: float, residual: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> Tensor:
    return layer_norm(drop(linear(x, weight, bias), dropout) + residual, scale, shift, eps)


def reference_layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    bias: Tensor | float = 0.0,
    dropout: float = 0.0,
    residual: Tensor | float = 0.0,
) -> Tensor:
    draw = DropoutDraw.new(dropout)
    kept = (x + bias) * feature_mask(draw, *x.shape).to(x.device) * draw.scale
    return F.layer_norm(kept + residual, x.shape[1:], scale, shift, eps)


def reference_project_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor, dropout: float, residual: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> Tensor:
    return reference_layer_norm(x @ weight.T, scale, shift, eps, bias, dropout, residual)
