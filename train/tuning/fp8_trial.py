"""FP8 beside bf16 on this device, in a few layers of the job's model: whether it agrees, and whether it is faster."""

import dataclasses
import logging
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bertforge.files.errors import UserError
from bertforge.kernels.fp8.scales import Scales
from bertforge.kernels.selection.fp8_check import check_casts
from bertforge.kernels.selection.self_check import LONGEST, CheckResult, judge, seeded
from bertforge.kernels.sets import Kernels
from bertforge.model.batch import Batch
from bertforge.model.families.catalogue import family_of
from bertforge.train import hardware
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.tuning.trials import seconds_of
from bertforge.train.tuning.tuner import Job

log = logging.getLogger(__name__)

_LAYERS, _VOCABULARY = 4, 64  # enough layers for both kinds of ModernBERT's, and for most casts to be inside kernels
TOLERANCE = 0.25  # rounding alone gives up to 0.15, a wrong scale 0.5 or more, and a wrong layout over 1


class Comparison(NamedTuple):
    checks: list[CheckResult]
    speed: float | None  # FP8's over bf16's; None if a check failed

    @property
    def problem(self) -> str | None:
        return next((str(check) for check in self.checks if check.problem), None)


class _Layers:
    def __init__(self, job: Job, kernels: Kernels, device: torch.device) -> None:
        config = dataclasses.replace(job.config.alone, layers=min(job.config.layers, _LAYERS), vocab_size=_VOCABULARY)
        with seeded(0, device), device:
            self._encoder = family_of(config).encoder(config, kernels).bfloat16().train()
        self._encoder.recompute, self._device = job.compute.recompute, device
        self._matrices = {str(number): matrix for number, matrix in enumerate(self._encoder.matrices())}
        self._scales = Scales(self._matrices, kernels.fp8, device)

    def _inputs(self, lengths: np.ndarray) -> tuple[Batch, Tensor]:
        ids = np.random.default_rng(0).integers(_VOCABULARY, size=lengths.sum())
        d_out = torch.randn(len(ids), self._encoder.config.hidden, dtype=torch.bfloat16, device=self._device)
        return Batch.of(ids, lengths, lengths, self._device), d_out

    def _step(self, batch: Batch, d_out: Tensor, fp8: bool) -> list[Tensor]:
        self._encoder.zero_grad()
        with self._scales.step() if fp8 else nullcontext():
            (out := self._encoder(batch)).backward(d_out)
        gradients: list[Any] = [one.weight.grad for one in self._matrices.values()]
        return [out.detach(), *gradients]

    def _results(self, lengths: np.ndarray, fp8: bool) -> list[Tensor]:
        with seeded(1, self._device):  # the same dropout masks
            return self._step(*self._inputs(lengths), fp8)

    def check(self, longest: int) -> CheckResult:
        """A run's first step casts in passes of its own, and its later ones inside the kernels."""

        def compute() -> tuple[list[Tensor], list[Tensor]]:
            results = partial(self._results, np.minimum([1, 17, 64, longest], longest))
            first = results(fp8=True)
            self._scales.update(self._scales.measurements().peaks.cpu().numpy())
            return first + results(fp8=True), 2 * results(fp8=False)

        return judge("layers in FP8", TOLERANCE, compute)

    def speed(self, lengths: np.ndarray) -> float:
        with seeded(1, self._device):
            step = partial(self._step, *self._inputs(lengths))
            in_bf16 = seconds_of(partial(step, fp8=False), self._device)
            return in_bf16 / seconds_of(partial(step, fp8=True), self._device)


def compare_with_bf16(job: Job, kernels: Kernels, max_tokens: int, ranks: Ranks) -> Comparison:
    """On this rank alone. It is timed on a micro-batch of the job's own rows."""
    layers = _Layers(job, kernels, ranks.device)
    checks = [check_casts(kernels.fp8, ranks.device), layers.check(min(job.loss.seq_len, LONGEST))]
    if any(check.problem for check in checks):
        return Comparison(checks, None)
    with hardware.explaining_out_of_memory(max_tokens):
        return Comparison(checks, layers.speed(job.own_lengths(max_tokens, ranks)))


def prove_fp8(job: Job, kernels: Kernels, max_tokens: int, ranks: Ranks) -> None:
    """FP8 was asked for, so nothing falls back from it."""
    comparison = compare_with_bf16(job, kernels, max_tokens, ranks)
    hardware.release_memory(ranks.device)
    if problem := ranks.first_problem(comparison.problem):
        raise UserError(
            f"precision=fp8 failed its check against bf16. {problem}. `bertforge doctor precision=fp8` tells more. "
            "Use precision=bf16."
        )
    speed = min(ranks.all_gather(comparison.speed))
    measured = f"at length {job.loss.seq_len}, its layers run at {speed:.2f} times the speed of bf16's"
    if speed > 1:
        log.info("FP8 agrees with bf16 here, and %s", measured)
    else:
        log.warning("FP8 IS NOT FASTER HERE: %s. Use precision=bf16, with which the same out resumes", measured)
