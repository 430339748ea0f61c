"""Setting one rank up to train: its precision, kernels, model and engine, from wherever the run starts."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bertforge.files.hub import ModelSource
from bertforge.kernels.selection.backend import select_kernels
from bertforge.kernels.selection.devices import DTYPES
from bertforge.model import huggingface
from bertforge.model.neighbour_start import neighbour_start
from bertforge.model.published import count_parameters, published_tensors
from bertforge.train import hardware
from bertforge.train.checkpoint import checkpoints
from bertforge.train.checkpoint.state import Progress
from bertforge.train.distributed.engine import MOMENTS, WEIGHTS, Engine
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.monitor.health import Health
from bertforge.train.plan import Phase, Plan
from bertforge.train.tuning.choice import Choice, choose
from bertforge.train.tuning.record import Tuning

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Learner:
    engine: Engine
    progress: Progress
    kind: hardware.StepKind
    resolved: dict[str, Any]  # what the run chose for itself
    frozen: dict[str, Tensor]  # the weights that the engine does not train
    choices: dict[Phase, Choice]  # for the phases that are still to run


def _starting_weights(plan: Plan, checkpoint: Path | None) -> dict[str, Tensor]:
    if checkpoint:
        return huggingface.read_weights(ModelSource(str(checkpoint), "checkpoint"), plan.config)
    if not plan.init:
        return neighbour_start(plan.config) if plan.neighbour_start else {}
    weights = plan.init.weights(plan.config, plan.tokenizer)
    # A task's own layers are expected to be new.
    expected = [one for one in published_tensors(plan.config) if one.name.startswith(("bert.", "cls."))]
    if missing := [tensor.name for tensor in expected if tensor.name not in weights]:
        log.warning("%s lacks these tensors, which start afresh: %s", plan.init.source, ", ".join(missing))
    if plan.output_bias:
        weights.setdefault(published_tensors(plan.config)[-1].name, torch.tensor([plan.output_bias]))
    return weights


def make_learner(
    plan: Plan, ranks: Ranks, own_checkpoint: Path | None, branch_point: Path | None, tunings: list[Tuning]
) -> Learner:
    """`tunings` are the run's earlier ones, which only rank 0 needs to have."""
    settings, config, checkpoint = plan.settings, plan.config, own_checkpoint or branch_point
    precision = hardware.choose_precision(settings.precision, ranks.device)
    dtype = DTYPES[precision]
    may_fall_back = ranks.size == ranks.local_size if settings.kernel_fallback is None else settings.kernel_fallback
    kernels = select_kernels(settings.kernels, config.workload(dtype), ranks.device, may_fall_back, ranks.first_problem)
    if ranks.device.type == "cpu":
        hardware.keep_freed_memory()
    resolved = {
        "parameters": count_parameters(config),
        "ranks": ranks.size,
        "device": ranks.device.type,
        "precision": precision,
        "kernels": kernels.name,
        "peak_tflops": settings.peak_tflops or hardware.peak_tflops(ranks.device, dtype),
    }

    state = checkpoints.read_state(checkpoint) if checkpoint else {}
    kind = hardware.StepKind(ranks.device.type, dtype, kernels.name, settings.activation_checkpointing)
    phases = [phase for phase in plan.phases if phase.last_step > state.get("step", 0)]
    choices = choose(plan, phases, kernels, kind, tunings, ranks)

    torch.manual_seed(settings.seed)
    weights = _starting_weights(plan, checkpoint)
    model = huggingface.build_model(config, kernels, weights)
    model.encoder.recompute = settings.activation_checkpointing and not plan.frozen
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(plan.frozen))
    frozen = {tensor.name: weights[tensor.name].float().clone() for tensor in plan.frozen_tensors() if ranks.is_first}
    engine = Engine(model, ranks, settings.optimizer, settings.zero, dtype, settings.clip_norm, plan.has_pairs)
    engine.restore(WEIGHTS, weights)  # DeepSpeed made its fp32 copy from the rounded model

    progress = Progress(longest_trained=plan.init.longest_trained if plan.init else 0)
    if checkpoint:
        progress = Progress.from_state(state)
        engine.restore_counters(state)
        for name in MOMENTS:
            engine.restore(name, checkpoints.read_moment(checkpoint, name))
        if not own_checkpoint:  # these were earned under other settings, and the best is in another folder
            progress.health, progress.best_step, progress.best_loss, progress.init_loss = Health(), None, None, None
    return Learner(engine, progress, kind, resolved, frozen, choices)
