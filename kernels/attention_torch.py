"""Attention in plain PyTorch: the path without Triton. It pads each sequence by less than 64 tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bertforge.kernels.dropout import dropout as drop
from bertforge.kernels.sequences import Sequences


def _attend(q: Tensor, k: Tensor, v: Tensor, filled: Tensor, dropout: float) -> Tensor:
    visible = filled[:, None, None, :]
    if not dropout or q.device.type != "cpu":
        return F.scaled_dot_product_attention(q, k, v, visible, dropout)
    # With dropout, PyTorch has no fused attention on a CPU, and its fallback spends most of its time on the mask.
    hidden = torch.zeros_like(visible, dtype=q.dtype).masked_fill_(~visible, float("-inf"))
    scores = ((q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)).add_(hidden)
    return drop(scores.softmax(-1), dropout) @ v


def attention(qkv: Tensor, sequences: Sequences, dropout: float = 0.0) -> Tensor:
    """Self-attention within each sequence: [tokens, 3, heads, head_dim] -> [tokens, heads, head_dim]."""
    padded = sequences.padded
    groups = qkv.index_select(0, padded.token_of_slot).split([filled.numel() for filled in padded.filled])
    outputs = []
    for group, filled in zip(groups, padded.filled, strict=True):
        q, k, v = (part.transpose(1, 2) for part in group.unflatten(0, filled.shape).unbind(2))
        outputs.append(_attend(q, k, v, filled, dropout).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, padded.slot_of_token)
