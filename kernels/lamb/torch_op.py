"""One LAMB step on a rank's flat slice of the weights: what the kernels are given, and the step in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bertforge.kernels.sequences import to_device

_ROW = 4096


def sum_of_squares(flat: Tensor) -> Tensor:
    """In float64. By rows, because one long fp32 sum on a CPU loses its later terms."""
    rows, rest = flat.split([len(flat) // _ROW * _ROW, len(flat) % _ROW])
    norms = torch.cat([rows.view(-1, _ROW).norm(dim=1), rest.norm()[None]])
    return norms.double().square().sum()


class Segments:
    """Where the parts of tensors lie in a flat slice. Elements outside them are padding, and are left alone."""

    def __init__(self, slices: list[slice], tensors: list[int], tensor_count: int, device: torch.device) -> None:
        self.slices, self.tensor_count, self.device = slices, tensor_count, device
        self.tensors = to_device(np.array(tensors, np.int64), device)  # whose part each segment is
        # Triton's interpreter pays for each program, and a GPU for each register.
        self.block = 1 << 15 if device.type == "cpu" else 1 << 11

    @cached_property
    def blocks(self) -> tuple[Tensor, Tensor]:
        """([blocks, 3], each segment's first block). A block is (start, stop, segment), aligned if it is full."""
        tables = [np.zeros((0, 3), np.int64)]
        for index, own in enumerate(self.slices):
            inner_edges = np.arange(own.start // self.block + 1, -(-own.stop // self.block)) * self.block
            edges = np.concatenate([[own.start], inner_edges, [own.stop]])
            tables.append(np.stack([edges[:-1], edges[1:], np.full(len(edges) - 1, index)], axis=1))
        firsts = np.cumsum([len(table) for table in tables])
        return to_device(np.concatenate(tables), self.device), to_device(firsts, self.device)


@dataclass(frozen=True)
class LambStep:
    """The flat tensors are fp32 and of one length. The gradient is used up: its memory takes the update."""

    weights: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    segments: Segments
    count: int  # of updates, this one included
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    trust_ratio: bool
    sum_over_ranks: Callable[[Tensor], object]  # in place
    gradient_scale: float = 1.0  # clipping's factor
    model_weights: Tensor | None = None  # takes a copy of the new weights, in its own type

    def trust_ratios(self, squares: Tensor) -> Tensor:
        """|weights| / |update| of each segment's whole tensor, from this rank's [segments, 2] sums of squares."""
        totals = squares.new_zeros(self.segments.tensor_count, 2).index_copy_(0, self.segments.tensors, squares)
        self.sum_over_ranks(totals)  # on every rank, even one that holds only padding
        weight_norms, update_norms = totals.index_select(0, self.segments.tensors).sqrt().unbind(1)
        return torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)


def lamb(step: LambStep) -> None:
    (beta1, beta2), gradient, slices = step.betas, step.gradient.mul_(step.gradient_scale), step.segments.slices
    step.exp_avg.lerp_(gradient, 1 - beta1)
    step.exp_avg_sq.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    update = torch.div(step.exp_avg_sq, 1 - beta2**step.count, out=gradient)
    update.sqrt_().add_(step.eps).mul_(1 - beta1**step.count)
    torch.div(step.exp_avg, update, out=update).add_(step.weights, alpha=step.weight_decay)
    if step.trust_ratio:
        parts = [flat[own] for own in slices for flat in (step.weights, update)]
        norms = torch.stack(torch._foreach_norm(parts)) if parts else update.new_zeros(0)
        for own, ratio in zip(slices, step.trust_ratios(norms.view(-1, 2).square()), strict=True):
            update[own].mul_(ratio)
    step.weights.sub_(update, alpha=step.lr)
    if step.model_weights is not None:
        step.model_weights.copy_(step.weights)


def reference_lamb(step: LambStep) -> None:
    """On one rank, whose segments are whole tensors."""
    beta1, beta2 = step.betas
    for own in step.segments.slices:
        weights, gradient = step.weights[own], step.gradient[own] * step.gradient_scale
        step.exp_avg[own] = beta1 * step.exp_avg[own] + (1 - beta1) * gradient
        step.exp_avg_sq[own] = beta2 * step.exp_avg_sq[own] + (1 - beta2) * gradient**2
        mean, variance = step.exp_avg[own] / (1 - beta1**step.count), step.exp_avg_sq[own] / (1 - beta2**step.count)
        update = mean / (variance.sqrt() + step.eps) + step.weight_decay * weights
        is_scaled = step.trust_ratio and weights.any() and update.any()
        weights -= step.lr * (weights.norm() / update.norm() if is_scaled else 1) * update
        if step.model_weights is not None:
            step.model_weights[own] = weights
