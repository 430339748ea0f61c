"""A copy of the model that one rank fine-tunes and scores, by `finetune`'s recipe.

It has no part in the run's engine or kernels: it is plain PyTorch in fp32. That is slower than the run's own steps, but
it needs no other rank, and its score does not depend on the run's ranks, ZeRO stage, precision or kernels.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from bertforge.kernels.sets import TORCH
from bertforge.model.hf_names import hf_tensors
from bertforge.model.huggingface import build_model
from bertforge.preprocessing.hashing import hash64
from bertforge.tasks.data.rows import Rows
from bertforge.train.data.order import split_batch
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.objectives.objective import Validation
from bertforge.train.objectives.task import TaskObjective
from bertforge.train.probing.probe import Probe


class ModelCopy:
    """Seeds PyTorch's generators. Raises a FloatingPointError if it diverges."""

    def __init__(
        self, probe: Probe, weights: Mapping[str, Tensor], device: torch.device, check_in: Callable[[], object]
    ) -> None:
        """What `weights` lack starts afresh. `check_in` is called before each micro-batch."""
        assert isinstance(probe.phase.objective, TaskObjective)
        self._probe, self._objective, self._check_in = probe, probe.phase.objective, check_in
        self._alone = Ranks(0, 1, 1, device)

        torch.manual_seed(probe.settings.seed)
        bias = hf_tensors(probe.config)[-1]
        weights = {**weights, bias.name: torch.full(bias.shape, probe.data.output_bias)}
        self._model = build_model(probe.config, TORCH, weights).to(device)

        settings, parameters = probe.settings.optimizer, list(self._model.parameters())
        groups = [
            {"params": [one for one in parameters if one.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [one for one in parameters if one.ndim == 1], "weight_decay": 0.0},
        ]
        betas = settings.betas[0], settings.betas[1]
        self._optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings.eps, fused=True)

    def _backward(self, micro_batch: np.ndarray, count: int) -> None:
        self._check_in()
        loss, _ = self._objective.loss_sums(self._model, TORCH, micro_batch, self._alone.device)
        (loss.sum() / max(count, 1)).backward()

    def train_step(self, step: int, lr: float) -> None:
        """`step` counts from 1."""
        probe, batch_size = self._probe, self._probe.phase.batch_size
        batch = self._objective.read_batch((step - 1) * batch_size, batch_size, 0.0, self._alone, probe.max_tokens)
        torch.manual_seed(int(hash64(probe.settings.seed, step, 0)[0]))  # for dropout, as on `finetune`'s rank 0
        self._optimizer.zero_grad()
        for micro_batch in batch.micro_batches:
            self._backward(micro_batch, batch.counts[0])
        if not math.isfinite(torch.nn.utils.clip_grad_norm_(self._model.parameters(), probe.settings.clip_norm)):
            raise FloatingPointError(f"its gradient is not finite at its step {step}")
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()

    def take_most_memory(self) -> None:
        """After a step, which leaves gradients and the optimizer's moments."""
        self._backward(self._objective.largest_micro_batch(self._probe.phase.batch_size, self._probe.max_tokens), 1)

    @torch.no_grad()
    def _logits(self, rows: Rows) -> np.ndarray:
        parts = []
        cuts = split_batch(rows.row_lengths, 1, self._probe.max_tokens)[0]
        for micro_batch in filter(len, np.split(np.arange(len(rows)), cuts)):
            self._check_in()
            parts.append(self._model(rows.batch(micro_batch, self._alone.device)).cpu().numpy())
        if not np.isfinite(logits := np.concatenate(parts)).all():
            raise FloatingPointError("its outputs are not finite")
        return logits

    def train_and_score(self) -> Validation:
        phase = self._probe.phase
        for step in range(1, phase.steps + 1):
            self.train_step(step, phase.lr_at(step))
        self._model.eval()
        return self._objective.score(self._logits)
