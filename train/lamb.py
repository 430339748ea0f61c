"""LAMB that is exact under ZeRO.

LAMB scales each tensor's update by |weights| / |update|. ZeRO hands an optimizer flat slices that cut across tensors,
so a stock LAMB takes the wrong norms. This one sums each published tensor's squares over the ranks that hold it.
"""

from collections.abc import Sized
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bertforge.train.partitions import Piece


class PartitionedLamb(torch.optim.Optimizer):
    """As in NVIDIA's recipe, groups with `trust_ratio=False` (biases, LayerNorm) take Adam's update as it is."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})
        self._pieces: list[Piece] = []
        self._tensor_count = 0

    def bind(self, pieces: list[Piece], tensors: Sized) -> None:
        self._pieces, self._tensor_count = pieces, len(tensors)

    def _apply_trust_ratios(self, flat: Tensor, update: Tensor) -> None:
        pieces = [piece for piece in self._pieces if piece.flat is flat]
        updates = [update[piece.in_flat] for piece in pieces]
        indexes = torch.tensor([piece.index for piece in pieces], dtype=torch.int64, device=flat.device)
        squares = flat.new_zeros(2, self._tensor_count)
        if pieces:
            norms = torch._foreach_norm([flat[piece.in_flat] for piece in pieces] + updates)
            squares[:, indexes] = torch.stack(norms).view(2, -1).square()
        dist.all_reduce(squares)  # on every rank, even one that holds only padding
        weight_norms, update_norms = squares.sqrt()
        ratios = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)
        for part, ratio in zip(updates, ratios[indexes], strict=True):
            part.mul_(ratio)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for flat in group["params"]:
                if flat.grad is None:
                    continue
                state = self.state[flat]
                count = float(state["step"].add_(1))
                state["exp_avg"].lerp_(flat.grad, 1 - beta1)
                state["exp_avg_sq"].mul_(beta2).addcmul_(flat.grad, flat.grad, value=1 - beta2)
                update = (state["exp_avg_sq"] / (1 - beta2**count)).sqrt_().add_(group["eps"]).mul_(1 - beta1**count)
                torch.div(state["exp_avg"], update, out=update).add_(flat, alpha=group["weight_decay"])
                if group["trust_ratio"]:
                    self._apply_trust_ratios(flat, update)
                flat.sub_(update, alpha=group["lr"])
