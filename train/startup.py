"""What all ranks settle before the model is built: where the run stands, and which kernels each phase takes."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from bertforge.files.locks import exclusive
from bertforge.kernels.selection.backend import select_for_all
from bertforge.kernels.sets import Kernels
from bertforge.train import hardware
from bertforge.train.budget.spending import spent_before
from bertforge.train.budget.waste import waste_warnings
from bertforge.train.checkpoint import checkpoints
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.flops import networks
from bertforge.train.plan import Phase, Plan
from bertforge.train.probing.probe import describe_probes
from bertforge.train.probing.prober import Prober
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import PretrainSettings
from bertforge.train.tuning.choice import Choice, choose, is_tuned
from bertforge.train.tuning.fp8_trial import prove_fp8
from bertforge.train.tuning.tuner import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    plan: Plan  # with the steps that an earlier start fitted to the budget
    own_checkpoint: Path | None
    branch_point: Path | None  # only while the run has no checkpoint of its own
    gpu_hours: float  # spent before this start, as rank 0 knows
    check_lock: Callable[[], None] | None  # only rank 0 holds the lock


def find_start(plan: Plan, folder: RunFolder, ranks: Ranks, resources: ExitStack) -> Start:
    """Locks the folder, for as long as `resources` lasts. Rank 0 reads it and tells the others."""
    ranks.stop_if_asked()  # also a barrier: every rank has checked the folder before rank 0 changes it
    own_checkpoint = branch_point = check_lock = None
    spent = 0.0
    if ranks.is_rank_zero:
        check_lock = resources.enter_context(exclusive(folder.path))
        folder.check(plan)  # again, now that no other job can be writing
        plan = folder.with_stored_steps(plan)
        own_checkpoint = checkpoints.latest_valid(folder.checkpoints)
        branch_point = None if own_checkpoint else plan.branch_point()
        spent = spent_before(folder, branch_point)
    steps = [phase.steps for phase in plan.phases]
    own_checkpoint, branch_point, steps = ranks.broadcast((own_checkpoint, branch_point, steps))
    return Start(plan.with_steps(steps), own_checkpoint, branch_point, spent, check_lock)


def choose_kernels(
    plan: Plan, dtype: torch.dtype, steps_done: int, folder: RunFolder, ranks: Ranks
) -> tuple[Kernels, dict[Phase, Choice]]:
    """The untuned kernels, and a choice for each phase that is still to run."""
    settings = plan.settings
    is_one_node = ranks.size == ranks.local_size
    may_fall_back = is_one_node if settings.kernel_fallback is None else settings.kernel_fallback
    workloads = [config.workload(dtype) for config, _ in networks(plan.config)]
    kernels = select_for_all(settings.kernels, workloads, ranks.device, may_fall_back, ranks.first_problem)
    if ranks.device.type == "cpu":
        hardware.keep_freed_memory()
    fp8 = settings.precision == "fp8"
    compute = hardware.ComputeSetup(ranks.device.type, dtype, kernels.name, settings.activation_checkpointing, fp8)
    phases = [phase for phase in plan.phases if phase.last_step > steps_done]
    for phase in phases:
        phase.objective.prepare(kernels, ranks.device, dtype)
    jobs = [
        Job(
            plan.config,
            compute,
            one.objective,
            one.objective.first_lengths(one.batch_size),
            settings.micro_batch_tokens,
            plan.frozen,
        )
        for one in phases
    ]
    stored = folder.read_tunings() if ranks.is_rank_zero else []
    choices = choose(jobs, kernels, is_tuned(settings.tune, ranks), stored, ranks)
    if fp8 and ranks.device.type == "cuda":
        for job, choice in zip(jobs, choices, strict=True):
            prove_fp8(job, choice.kernels, choice.micro_batch_tokens, ranks)
    return kernels, dict(zip(phases, choices, strict=True))


def announce(plan: Plan, choices: dict[Phase, Choice], prober: Prober | None, ranks: Ranks) -> None:
    """What the run will do, and what is likely to waste it."""
    for phase, choice in choices.items():
        log.info("%s; micro_batch_tokens=%d", phase.describe(), choice.micro_batch_tokens)
        for warning in phase.objective.warnings(phase.batch_size):
            log.warning(warning)
    for line in plan.describe_stages():
        log.info(line)
    if prober:
        log.info("%s; about %.0f s each", describe_probes(prober.probe, plan), prober.seconds)
    if isinstance(plan.settings, PretrainSettings) and ranks.is_rank_zero:
        if (gpus := plan.settings.gpus or ranks.size) != ranks.size:
            log.warning("gpus=%d is only for a dry run: this run has %d. Set nproc, or use srun.", gpus, ranks.size)
        for warning in waste_warnings(plan, ranks.size, ranks.device.type == "cuda"):
            log.warning(warning)
