"""MiniLMv2's loss as its paper writes it, one sequence and one head at a time."""

import torch


def plain_relation_loss(student, teacher, heads):
    """Of one sequence, summed over its tokens. Each model gives its (queries, keys, values), each [tokens, width]."""
    total = 0
    for ours, theirs in zip(student, teacher, strict=True):
        for own, wanted in zip(ours.chunk(heads, 1), theirs.chunk(heads, 1), strict=True):
            q, p = (torch.softmax(x @ x.T / x.shape[1] ** 0.5, 1) for x in (own, wanted))
            total = total + (p * (p / q).log()).sum() / heads
    return total
