"""Muon for the layers' matrices and AdamW for the rest, exact under ZeRO.

Muon replaces a matrix's momentum by the nearest orthogonal matrix. ZeRO's flat slices cut across matrices, so the ranks
first put those that are cut together again. Updates are scaled to the size of AdamW's, so that one rate serves both.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bertforge.model.published import PublishedTensor
from bertforge.train.partitions import Piece

_ADAMW_UPDATE_SIZE = 0.2
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5  # Keller Jordan's coefficients


def orthogonalized(matrix: Tensor) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if is_tall else x


class PartitionedMuon(torch.optim.AdamW):
    """One group holds exactly the layers' matrices, and as `muon` their multiple of the rate. The others have None."""

    def bind(self, pieces: list[Piece], tensors: list[PublishedTensor]) -> None:
        held = {piece.index: piece for piece in pieces}
        holders = torch.zeros(len(tensors), dtype=torch.int32, device=next(iter(self.state)).device)
        holders[list(held)] = 1
        dist.all_reduce(holders)
        self._matrices = [
            (tensor, held.get(index), count > 1)
            for index, (tensor, count) in enumerate(zip(tensors, holders.tolist(), strict=True))
            if tensor.is_layer_matrix
        ]

    def _step_matrices(self, flat: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[flat]
        state["step"] += 1
        momentum = group["betas"][0]
        direction = gradient.lerp_(state["exp_avg"].lerp_(gradient, 1 - momentum), momentum)  # Nesterov's
        lr = group["lr"] * group["muon"]
        flat.mul_(1 - lr * group["weight_decay"])
        for tensor, piece, is_cut in self._matrices:
            if not (piece or is_cut):
                continue
            whole = flat.new_zeros(tensor.size)
            if piece:
                whole[piece.in_tensor] = direction[piece.in_flat]
            if is_cut:
                dist.all_reduce(whole)
            if piece:
                update = orthogonalized(whole.view(tensor.shape)).flatten()[piece.in_tensor]
                flat[piece.in_flat].sub_(update, alpha=lr * _ADAMW_UPDATE_SIZE * max(tensor.shape) ** 0.5)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for flat in group["params"] if group["muon"] is not None else ():
                if flat.grad is not None:
                    self._step_matrices(flat, flat.grad, group)
                    flat.grad = None  # so that AdamW passes it over
        return super().step()
