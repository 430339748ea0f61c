"""Attention in plain PyTorch, and its reference. Each sequence is padded by under 64 tokens, for this step alone."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bertforge.kernels.dropout.torch_op import DropoutRng, score_mask
from bertforge.kernels.dropout.torch_op import dropout as drop
from bertforge.kernels.linear import linear
from bertforge.kernels.sequences import Sequences

# The memory-efficient kernel takes masks and runs on a V100. cuDNN's would build a plan for every new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Pad(torch.autograd.Function):
    """Padding slots get no gradient, so the backward pass is a gather too, where autograd's would be a scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token_of_slot: Tensor, slot_of_token: Tensor) -> Tensor:
        ctx.slot_of_token = slot_of_token
        return x.index_select(0, token_of_slot)

    @staticmethod
    def backward(ctx: Any, d_padded: Tensor) -> tuple[Tensor, None, None]:
        return d_padded.index_select(0, ctx.slot_of_token), None, None


def _attend(q: Tensor, k: Tensor, v: Tensor, filled: Tensor, dropout: float) -> Tensor:
    visible = filled[:, None, None, :]
    if not dropout or q.device.type != "cpu":
        with sdpa_kernel(_BACKENDS):
            return F.scaled_dot_product_attention(q, k, v, visible, dropout)
    # With dropout, PyTorch has no fused attention on a CPU, and its fallback spends most of its time on the mask.
    hidden = torch.zeros_like(visible, dtype=q.dtype).masked_fill_(~visible, float("-inf"))
    scores = ((q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)).add_(hidden)
    return drop(scores.softmax(-1), dropout) @ v


def attention(qkv: Tensor, sequences: Sequences, dropout: float = 0.0) -> Tensor:
    """Self-attention within each sequence: [tokens, 3, heads, head_dim] -> [tokens, heads, head_dim]."""
    padded = sequences.padded
    slots = _Pad.apply(qkv, padded.token_of_slot, padded.slot_of_token)
    outputs = []
    for group, filled in zip(slots.split([filled.numel() for filled in padded.filled]), padded.filled, strict=True):
        q, k, v = (part.transpose(1, 2) for part in group.unflatten(0, filled.shape).unbind(2))
        outputs.append(_attend(q, k, v, filled, dropout).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, padded.slot_of_token)


def flash_attention(qkv: Tensor, sequences: Sequences, dropout: float = 0.0) -> Tensor:
    """The same with no padding, for 16 bits on a GPU. Through the private operator, as `varlen_attn` has no dropout."""
    ragged = (sequences.offsets, sequences.offsets, sequences.longest, sequences.longest)
    return torch.ops.aten._flash_attention_forward(*qkv.unbind(1), *ragged, dropout, False, False)[0]


def attend(
    x: Tensor, weight: Tensor, bias: Tensor, sequences: Sequences, heads: int, dropout: float,
    attention: Callable[[Tensor, Sequences, float], Tensor] = attention,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return attention(linear(x, weight, bias).unflatten(1, (3, heads, -1)), sequences, dropout).flatten(1), x


def reference_attention(qkv: Tensor, sequences: Sequences, dropout: float = 0.0) -> Tensor:
    rng, outputs = DropoutRng.new(dropout), []
    for first, length in zip(sequences.host_offsets.tolist(), sequences.lengths.tolist(), strict=False):
        q, k, v = qkv[first : first + length].permute(1, 2, 0, 3)
        weights = (q @ k.transpose(1, 2) / q.shape[-1] ** 0.5).softmax(-1)
        if dropout:
            weights = weights * score_mask(rng, len(q), first, length).to(qkv.device) * rng.scale
        outputs.append((weights @ v).transpose(0, 1))
    return torch.cat(outputs)


def reference_attend(
    x: Tensor, weight: Tensor, bias: Tensor, sequences: Sequences, heads: int, dropout: float
) -> tuple[Tensor, Tensor]:
    return reference_attention((x @ weight.T + bias).view(len(x), 3, heads, -1), sequences, dropout).flatten(1), x
