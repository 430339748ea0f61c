"""LayerNorm with its bias, dropout and residual in plain PyTorch: the path without Triton."""

import torch.nn.functional as F
from torch import Tensor

from bertforge.kernels.dropout import dropout as drop


def layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """LayerNorm(dropout(x + bias) + residual): [tokens, hidden] -> [tokens, hidden]."""
    x = drop(x if bias is None else x + bias, dropout)
    return F.layer_norm(x if residual is None else x + residual, x.shape[-1:], scale, shift, eps)
