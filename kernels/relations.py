"""MiniLMv2's loss: how far a student's attention relations are from its teacher's (Wang et al., 2021).

Queries, keys and values are each cut into the same number of relation heads in both models, so the widths may differ.
A head's relation is the softmax of its scaled products with itself, within a sequence. These matrices would take more
memory than the student's layers, so they are made a few sequences at a time, with their gradient, and never kept.
"""

from typing import Any

import torch
from torch import Tensor

from bertforge.kernels.sequences import Sequences

MOST_SCORES = {"cuda": 1 << 26, "cpu": 1 << 20}  # at a time, unless one sequence has more
_AT_PADDING = -1e9  # finite, so that its probability of 0 times its logarithm is 0


def _by_head(qkv: Tensor, tokens: Tensor, heads: int) -> Tensor:
    """-> [sequences, 3 x heads, length, head size], scaled so that products need no more scaling."""
    vectors = qkv[tokens].to(torch.promote_types(qkv.dtype, torch.float32)).view(*tokens.shape, 3 * heads, -1)
    return (vectors * vectors.shape[3] ** -0.25).transpose(1, 2).contiguous()


def _loss_and_gradient(student: Tensor, teacher: Tensor, filled: Tensor) -> tuple[Tensor, Tensor]:
    """Summed over tokens and heads. The gradient is [slots, 3 x width], and is by the vectors before their scaling."""
    padding, is_token = (~filled * _AT_PADDING)[:, None, None, :], filled[:, None, :, None]
    log_student, log_teacher = ((x @ x.mT).add_(padding).log_softmax(3) for x in (student, teacher))
    wanted = log_teacher.exp()
    loss = (log_teacher.sub_(log_student).mul_(wanted).sum(3, keepdim=True) * is_token).sum()
    d_scores = log_student.exp_().sub_(wanted)
    gradient = (d_scores @ student) * is_token + d_scores.mT @ (student * is_token)
    return loss, (gradient * student.shape[3] ** -0.25).transpose(1, 2).reshape(filled.numel(), -1)


class _RelationLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, sequences: Sequences, heads: int) -> Tensor:
        padded, losses, gradients = sequences.padded, [], []
        groups = padded.token_of_slot.split([filled.numel() for filled in padded.filled])
        for tokens, filled in zip(groups, padded.filled, strict=True):
            at_once = max(1, MOST_SCORES[student.device.type] // (3 * heads * filled.shape[1] ** 2))
            for own, own_filled in zip(tokens.view(filled.shape).split(at_once), filled.split(at_once), strict=True):
                vectors = _by_head(student, own, heads), _by_head(teacher, own, heads)
                loss, gradient = _loss_and_gradient(*vectors, own_filled)
                losses.append(loss)
                gradients.append(gradient)
        ctx.save_for_backward(torch.cat(gradients)[padded.slot_of_token] / heads)
        ctx.dtype = student.dtype
        return torch.stack(losses).sum() / heads

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, None, None, None]:
        return (ctx.saved_tensors[0] * d_loss).to(ctx.dtype), None, None, None


def relation_loss(student: Tensor, teacher: Tensor, sequences: Sequences, heads: int) -> Tensor:
    """Both are [tokens, 3 x width]. The KL divergence, summed over tokens and Q, K and V, and averaged over heads."""
    return _RelationLoss.apply(student, teacher, sequences, heads)
