"""Finding the fastest correct kernels and micro-batch size for one phase, on the ranks' own devices."""

import dataclasses
import itertools
import time
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from bertforge.files.errors import UserError
from bertforge.kernels.linear import GradientSum, attach_sum
from bertforge.kernels.selection.candidates import Candidate, candidates_for, with_candidates
from bertforge.kernels.selection.self_check import LONGEST, OPERATIONS, Case, cases_of, random_arguments
from bertforge.kernels.sets import Kernels
from bertforge.model.config import ModelConfig
from bertforge.model.hf_names import count_parameters
from bertforge.model.huggingface import Model, build_model
from bertforge.train import hardware
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.flops import networks
from bertforge.train.objectives.objective import Loss
from bertforge.train.tuning.record import MICRO_BATCH, OUT_OF_TIME, Trial, Tuning, fastest
from bertforge.train.tuning.trials import Dropped, Timing, Trials, forward_and_backward, ramp_up, seconds_of

_SHARE_FOR_KERNELS = 0.75  # of the time; compiling is the slow part
_SLOW_CALL_SECONDS = 1.0  # a kernel that takes this long need not be timed on more tokens


@dataclass(frozen=True)
class Job:
    """A phase, as far as its speed goes."""

    config: ModelConfig
    compute: hardware.ComputeSetup
    loss: Loss
    lengths: np.ndarray  # of one batch's rows, over all ranks
    micro_batch_tokens: int | None = None  # the user's, if they chose
    frozen: tuple[str, ...] = ()

    def fitting_size(self, compute: hardware.ComputeSetup, ranks: Ranks) -> int:
        return hardware.fitting_tokens(self.config, self.loss.seq_len, self.loss.mask_rate, compute, ranks)

    def untuned_size(self, compute: hardware.ComputeSetup, ranks: Ranks) -> int:
        if self.micro_batch_tokens:
            return self.micro_batch_tokens
        return max(self.loss.seq_len, min(self.fitting_size(compute, ranks), hardware.MAX_TOKENS[compute.device]))

    def own_lengths(self, tokens: int, ranks: Ranks) -> np.ndarray:
        """Of real rows that make a rank's micro-batch of at most so many tokens, or of one row."""
        lengths = np.minimum(self.lengths, self.loss.seq_len)[:: ranks.size]
        return lengths[: max(1, np.searchsorted(lengths.cumsum(), tokens, "right"))]


class Tuner:
    """Every rank makes the same calls, and gets the same answers."""

    def __init__(self, job: Job, untuned: Kernels, ranks: Ranks) -> None:
        self._job, self._untuned, self._ranks = job, untuned, ranks
        self._work = job.config.workload(job.compute.dtype)
        self.candidates = candidates_for(untuned, self._work, job.loss.seq_len, ranks.device, job.compute.fp8)
        usual = job.untuned_size(job.compute, ranks)
        # The usual size comes first. Those beyond a rank's share of the batch give one and the same micro-batch.
        self._sizes: dict[int, int] = {}
        fitting = job.fitting_size(job.compute, ranks)
        others = [size for size in (2 * usual, usual // 2) if job.loss.seq_len <= size <= fitting]
        for size in [usual] if job.micro_batch_tokens else [usual, *others]:
            if (tokens := job.loss.tokens_in(self._micro_batch(size))) not in self._sizes.values():
                self._sizes[size] = tokens
        self.conditions: dict[str, Any] = {
            "device": sorted(set(ranks.all_gather(hardware.device_name(ranks.device)))),
            "precision": "fp8" if job.compute.fp8 else str(job.compute.dtype).removeprefix("torch."),
            "kernels": untuned.name,
            "activation_checkpointing": job.compute.recompute,
            **{name: getattr(job.config, name) for name in ("layers", "hidden", "heads", "intermediate", "vocab_size")},
            "dropout": self._work.dropout,
            "head": job.config.head.kind,
            "frozen": list(job.frozen),
            "seq_len": job.loss.seq_len,
            "mask_rate": job.loss.mask_rate,
            "micro_batches": {str(size): tokens for size, tokens in self._sizes.items()},
        }
        if self._work.window is not None:
            self.conditions["window"] = self._work.window
        if beside := networks(job.config)[1:]:
            self.conditions["beside"] = [[one.layers, one.hidden, one.heads, one.intermediate] for one, _ in beside]

    def _micro_batch(self, size: int) -> Any:
        rows = -(-len(self._job.lengths) // self._ranks.size)
        return self._job.loss.largest_micro_batch(rows, max(size, self._job.loss.seq_len))

    def _chosen(self, names: dict[str, str]) -> dict[str, Candidate]:
        return {
            operation: candidate
            for operation, candidates in self.candidates.items()
            for candidate in candidates
            if candidate.name == names.get(operation)
        }

    def kernels(self, names: dict[str, str]) -> Kernels:
        return with_candidates(self._untuned, self._chosen(names))

    def _cases(self, operation: str) -> list[Case]:
        return cases_of(operation, self._work, self._ranks.device, min(self._job.loss.seq_len, LONGEST))

    @staticmethod
    def _problem(candidate: Candidate, cases: list[Case]) -> str | None:
        checks = (case.check(candidate.function) for case in cases if not (case.dropout and candidate.is_pytorch))
        return next((check.problem for check in checks if check.problem), None)

    def objection(self, tuning: Tuning) -> str | None:
        """Why choices that were made earlier cannot be used here, if they cannot."""
        chosen, problem = self._chosen(tuning.kernels), None
        if len(chosen) < len(self.candidates):
            return "this release does not have its kernels"
        for operation, candidate in chosen.items():
            if len(self.candidates[operation]) > 1 and (own := self._problem(candidate, self._cases(operation))):
                problem = f"{OPERATIONS[operation]} by {candidate.name} {own}"
        return self._ranks.first_problem(problem)

    def _time_kernel(self, operation: str, candidate: Candidate, max_tokens: int) -> Timing:
        lengths, device = self._job.own_lengths(max_tokens, self._ranks), self._ranks.device
        scored = max(1, round(lengths.sum() * self._job.loss.mask_rate))
        arguments = random_arguments(operation, self._work, lengths, scored, self._work.dropout, device)
        return Timing(int(lengths.sum()), seconds_of(forward_and_backward(candidate.function, arguments), device))

    def _try_kernels(self, trials: Trials) -> dict[str, list[Trial]]:
        tokens, cases = int(self._job.own_lengths(next(iter(self._sizes)), self._ranks).sum()), cache(self._cases)

        def measure(operation: str, candidate: Candidate) -> Timing:
            if problem := self._problem(candidate, cases(operation)):
                raise Dropped(problem)
            return ramp_up(partial(self._time_kernel, operation, candidate), tokens, _SLOW_CALL_SECONDS)

        contested = {operation: own for operation, own in self.candidates.items() if len(own) > 1}
        if not self._job.loss.mask_rate:  # a task has no loss over the vocabulary
            contested.pop("cross_entropy", None)
        results: dict[str, list[Trial]] = {operation: [] for operation in contested}
        # In turns, so that a shortage of time cuts each list's tail and not a whole operation.
        for turn in itertools.zip_longest(*contested.values()):
            for (operation, so_far), candidate in zip(results.items(), turn, strict=True):
                if candidate:
                    has_none = bool(so_far) and all(trial.problem not in (None, OUT_OF_TIME) for trial in so_far)
                    so_far.append(
                        trials.run(operation, candidate.name, partial(measure, operation, candidate), has_none)
                    )
        return results

    def _choose(self, operation: str, trials: list[Trial]) -> str:
        if best := fastest(trials):
            return best.name
        if not trials or trials[0].problem == OUT_OF_TIME:
            return self.candidates[operation][0].name
        problems = "; ".join(f"{trial.name} {trial.problem}" for trial in trials[:2])
        raise UserError(
            f"tuning found no working {OPERATIONS[operation]}: {problems}. If memory ran out, lower "
            "micro_batch_tokens. Otherwise `bertforge doctor` tells more."
        )

    def _trial_model(self, kernels: Kernels) -> tuple[Model, torch.Tensor]:
        """With fp32 sums as in training, and a tensor that takes the memory which the optimizer will."""
        job = self._job
        with self._ranks.device:
            model = build_model(job.config, kernels, {}, job.frozen, job.compute.recompute).to(job.compute.dtype)
            for parameter in model.parameters():
                attach_sum(parameter, GradientSum(torch.zeros(parameter.shape)))
            taken = count_parameters(job.config) * (job.compute.dtype.itemsize + 4)
            rest = hardware.state_bytes(job.config, job.compute, self._ranks.size) - taken
            return model.train(), torch.empty(int(rest), dtype=torch.uint8)

    def _try_sizes(self, names: dict[str, str], trials: Trials) -> tuple[int, list[Trial]]:
        job, device, kernels = self._job, self._ranks.device, self.kernels(names)
        compute = job.compute
        if any(one.is_pytorch for operation, one in self._chosen(names).items() if operation != "cross_entropy"):
            compute = dataclasses.replace(compute, kernels="torch")
        fitting, trial_model = job.fitting_size(compute, self._ranks), cache(partial(self._trial_model, kernels))

        def time_at(size: int) -> Timing:
            model, micro_batch = trial_model()[0], self._micro_batch(size)
            seconds = seconds_of(
                lambda: job.loss.loss_sums(model, kernels, micro_batch, device)[0].sum().backward(), device
            )
            return Timing(job.loss.tokens_in(micro_batch), seconds)

        def measure(tokens: int) -> Timing:
            if tokens > fitting and not job.micro_batch_tokens:
                raise Dropped("would leave too little memory, by estimate")
            if (timing := ramp_up(time_at, tokens, trials.seconds_left / 2)).tokens < tokens:
                raise Dropped(OUT_OF_TIME)
            return timing

        results = [trials.run(MICRO_BATCH, str(size), partial(measure, tokens)) for size, tokens in self._sizes.items()]
        best = fastest(results)
        return int(best.name) if best else job.untuned_size(compute, self._ranks), results

    def tune(self, seconds: float) -> Tuning:
        started = time.monotonic()
        results = self._try_kernels(Trials(self._ranks, started + _SHARE_FOR_KERNELS * seconds))
        names = {operation: self._choose(operation, results.get(operation, [])) for operation in self.candidates}
        size, results[MICRO_BATCH] = self._try_sizes(names, Trials(self._ranks, started + seconds))
        hardware.release_memory(self._ranks.device)
        took = round(time.monotonic() - started, 1)
        return Tuning(self.conditions, hardware.versions(), took, names, size, results)
