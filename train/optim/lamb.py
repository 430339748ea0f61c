"""LAMB that is exact under ZeRO.

LAMB scales each tensor's update by |weights| / |update|. ZeRO hands an optimizer flat slices that cut across tensors,
so a stock LAMB takes the wrong norms. This one sums each Hugging Face tensor's squares over the ranks that hold it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bertforge.kernels.lamb.torch_op import LambStep, Segments
from bertforge.train.optim.layout import Layout


class PartitionedLamb(torch.optim.Optimizer):
    """As in NVIDIA's recipe, groups with `trust_ratio=False` (biases, LayerNorm) take Adam's update as it is.

    A group's `count` is the number of the coming update. It is kept on the host, where the device need not be asked.
    """

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float,
        kernel: Callable[[LambStep], None],
    ) -> None:  # fmt: skip
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})
        self._kernel = kernel
        self._segments: dict[Tensor, Segments] = {}

    def bind(self, layout: Layout) -> None:
        for number, flat in enumerate(layout.partitions):
            own = [part for part in layout.own if part.partition == number]
            slices, tensors = [part.in_flat for part in own], [part.index for part in own]
            self._segments[flat] = Segments(slices, tensors, len(layout.by_tensor), flat.device)

    @torch.no_grad()
    def step(
        self, closure: Any = None, gradient_scale: float = 1.0, model_weights: Mapping[Tensor, Tensor] | None = None
    ) -> Any:
        """`model_weights` says where each partition's new weights are copied to."""
        for group in self.param_groups:
            for flat in group["params"]:
                if flat.grad is None:
                    continue
                step = LambStep(
                    weights=flat.detach(),
                    gradient=flat.grad,
                    exp_avg=self.state[flat]["exp_avg"],
                    exp_avg_sq=self.state[flat]["exp_avg_sq"],
                    segments=self._segments[flat],
                    sum_over_ranks=dist.all_reduce,
                    gradient_scale=gradient_scale,
                    model_weights=model_weights[flat] if model_weights else None,
                    **{name: group[name] for name in ("count", "lr", "betas", "eps", "weight_decay", "trust_ratio")},
                )
                self._kernel(step)
