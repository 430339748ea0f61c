"""The ablation's models: the product's encoder with attention in one direction, and task heads on several encoders."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertforge.kernels.sequences import Sequences
from bertforge.kernels.sets import TORCH, Kernels
from bertforge.model.batch import Batch
from bertforge.model.config import Head
from bertforge.model.encoder import Encoder
from bertforge.model.layers import Linear

LEFT_TO_RIGHT, BOTH_WAYS, RIGHT_TO_LEFT = 1, 0, -1


def _attend(
    direction: int, x: Tensor, weight: Tensor, bias: Tensor, sequences: Sequences, heads: int, dropout: float
) -> tuple[Tensor, Tensor]:
    padded, outputs = sequences.padded, []
    slots = F.linear(x, weight, bias).unflatten(1, (3, heads, -1)).index_select(0, padded.token_of_slot)
    for group, filled in zip(slots.split([filled.numel() for filled in padded.filled]), padded.filled, strict=True):
        q, k, v = (part.transpose(1, 2) for part in group.unflatten(0, filled.shape).unbind(2))
        places = torch.arange(filled.shape[1], device=x.device)
        behind = (places[:, None] - places) * direction
        visible = (filled[:, None, None, :] & (behind >= 0)) | (behind == 0)  # padding must see something
        outputs.append(F.scaled_dot_product_attention(q, k, v, visible, dropout).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, padded.slot_of_token).flatten(1), x


def kernels_for(direction: int) -> Kernels:
    return dataclasses.replace(TORCH, attend=partial(_attend, direction)) if direction else TORCH


def next_tokens(batch: Batch, direction: int) -> tuple[Tensor, Tensor]:
    """(the places that have a next token in that direction, those tokens)"""
    is_first = torch.zeros_like(batch.ids, dtype=torch.bool).index_fill_(0, batch.sequences.offsets[:-1].long(), True)
    later = torch.nonzero(~is_first)[:, 0]
    places = later - 1 if direction == LEFT_TO_RIGHT else later
    return places, batch.ids[places + direction]


class Joined(nn.Module):
    """A sentence is the mean of its tokens for every model, as a one-way model's first token sees nothing else."""

    def __init__(self, encoders: Sequence[Encoder], hidden: int, head: Head) -> None:
        super().__init__()
        self.encoders, self.output = nn.ModuleList(encoders), Linear(hidden * len(encoders), head.outputs)
        self._is_pooled = head.is_pooled

    def forward(self, batch: Batch) -> Tensor:
        x = torch.cat([encoder(batch) for encoder in self.encoders], 1)
        if self._is_pooled:
            x = torch.segment_reduce(x, "mean", offsets=batch.sequences.offsets)
        return self.output(x)
