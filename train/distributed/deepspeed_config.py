"""DeepSpeed's config: our own, and what `deepspeed.*` may change in it. Checking that needs no DeepSpeed."""

import difflib
import logging
import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import torch

from bertforge.files.errors import UserError
from bertforge.files.keys import flatten
from bertforge.model.huggingface import Model
from bertforge.train.distributed.placement import RENDEZVOUS_VARIABLE
from bertforge.train.settings import TrainSettings

log = logging.getLogger(__name__)

FIRST_LOSS_SCALE_POWER = 16
COMMUNICATION_TYPE = "communication_data_type"
_BUCKET_ELEMENTS = 50_000_000
_REDUCE_BUCKET = "zero_optimization.reduce_bucket_size"


class _Allowed(NamedTuple):
    kind: type
    stages: tuple[int, ...]  # at which DeepSpeed obeys it
    least: int = 0


# Each is tested to leave the weights as they were, but for rounding.
_ALLOWED = {
    COMMUNICATION_TYPE: _Allowed(str, (1, 2, 3)),
    _REDUCE_BUCKET: _Allowed(int, (1, 2, 3), least=1),
    "zero_optimization.overlap_comm": _Allowed(bool, (1, 2, 3)),
    "zero_optimization.allgather_bucket_size": _Allowed(int, ()),
    "zero_optimization.stage3_prefetch_bucket_size": _Allowed(int, (3,)),
    "zero_optimization.stage3_param_persistence_threshold": _Allowed(int, (3,)),
    "zero_optimization.stage3_max_live_parameters": _Allowed(int, (3,)),
    "zero_optimization.stage3_max_reuse_distance": _Allowed(int, (3,)),
}

# By the patterns of the keys and sections that it is for, why they are refused, and the remedy.
_REFUSED = {
    ("zero_optimization.stage",): "the stage also decides how the optimizer and the checkpoints work. Set zero",
    ("train_*batch_size*", "*gradient_accumulation*"): (
        "a step is divided by tokens, so that it is the same on any number of GPUs. "
        "Set batch_size and micro_batch_tokens"
    ),
    ("gradient_clipping", "zero_optimization.compute_grad_norm"): (
        "the trainer needs the gradient's norm, to clip it and to skip a step that overflows. Set clip_norm"
    ),
    ("fp16", "bf16", "bfloat16", "amp", "torch_autocast"): (
        "the kernels are chosen and checked for one precision, and checkpoints hold its loss scale. Set precision"
    ),
    ("data_types",): "micro-batches are summed in fp32, as in 16 bits the sum is off by several per cent. Leave it out",
    ("optimizer", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"): (
        "checkpoints hold our own optimizers' state, and DeepSpeed's LAMB is wrong under ZeRO. Set optimizer"
    ),
    ("scheduler",): "the learning rate must follow from the step alone, for a resume. Set schedule and warmup_steps",
    ("prescale_gradients", "gradient_predivide_factor", "gradient_allreduce_op", "sparse_gradients"): (
        "losses are already divided by the whole batch's counts. Leave it out"
    ),
    ("zero_optimization.*offload*", "zero_optimization.zenflow", "zero_optimization.reflow", "aio"): (
        "the optimizers and checkpoints need the partitions on the device. "
        "To save memory, set zero=3, activation_checkpointing=true or a lower micro_batch_tokens"
    ),
    (
        *("zero_optimization.round_robin_gradients", "zero_optimization.sub_group_size"),
        *("zero_optimization.parameter_alignment", "zero_optimization.legacy_stage1"),
    ): "it moves tensors within the partitions, where LAMB, Muon and checkpoints must find them. Leave it out",
    ("zero_optimization.zero_quantized_*", "*quantiz*", "compression_training"): (
        f"quantizing changes what is learnt. To send less, set deepspeed.{COMMUNICATION_TYPE}=bf16"
    ),
    ("zero_optimization.zero_hpz_*", "zero_optimization.mics_*", "*_parallel*", "pipeline"): (
        "LAMB, Muon and checkpoints need one set of partitions, over all the ranks. Leave it out"
    ),
    ("checkpoint", "zero_optimization.*checkpoint", "zero_optimization.*_on_model_save", "elasticity"): (
        "DeepSpeed's checkpoints are not used. Ours load on any number of GPUs: see the keys under checkpoint"
    ),
    ("activation_checkpointing",): "the model recomputes its own layers. Set activation_checkpointing=true",
    ("wandb", "tensorboard", "comet", "csv_monitor"): (
        "the run would be logged twice, and any secret in this key would be stored with it. "
        "Use the keys under wandb, or tensorboard=true"
    ),
    ("steps_per_print", "*_breakdown", "flops_profiler", "comms_logger", "timers", "dump_state"): (
        "DeepSpeed's log is off, and its timers make the host wait for the GPU. Set log_every or profile_steps"
    ),
    ("autotuning", "compile"): "the run chooses its own kernels and micro-batches, and a resume keeps them. Set tune",
}


def _refusal(name: str) -> UserError:
    """It never shows the value, which may be a secret."""
    for patterns, reason in _REFUSED.items():
        if any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns):
            return UserError(f"deepspeed.{name} cannot be set: {reason}.")
    by_last_part = {known.rpartition(".")[2]: known for known in _ALLOWED}
    close = difflib.get_close_matches(name.rpartition(".")[2], by_last_part, 1, cutoff=0.8)
    hint = f"Did you mean deepspeed.{by_last_part[close[0]]}?" if close else f"Those are {', '.join(_ALLOWED)}."
    return UserError(f"deepspeed.{name} is not among the settings that are known to be safe here. {hint}")


def _typed(name: str, value: Any) -> Any:
    kind, _, least = _ALLOWED[name]
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # such as 5e7
    if kind is int and not (type(value) is int and least <= value < 2**63):
        raise UserError(f"deepspeed.{name}={value}: expected a whole number of elements, {least} or more, such as 5e7.")
    if kind is bool and not isinstance(value, bool):
        raise UserError(f"deepspeed.{name}={value}: expected true or false.")
    if name == COMMUNICATION_TYPE and value not in ("fp32", "bf16", "fp16"):
        raise UserError(f"deepspeed.{name}={value} is not known. Choose from fp32, bf16, fp16.")
    return value


def _checked(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted name, with the types that DeepSpeed wants."""
    # null takes back what a recipe has set.
    given = {name: value for name, value in flatten(overrides).items() if value is not None}
    if refused := next((name for name in given if name not in _ALLOWED), None):
        raise _refusal(refused)
    return {name: _typed(name, value) for name, value in given.items()}


def _why_unused(name: str, settings: TrainSettings) -> str | None:
    stages = _ALLOWED[name].stages
    if not stages:
        return "DeepSpeed gathers each group of weights in one call. Leave it out"
    if settings.zero not in stages:
        return f"it is for zero={stages[0]}. Set that, or leave it out"
    if settings.zero == 1 and settings.precision != "fp16" and name != COMMUNICATION_TYPE:
        return (
            "at zero=1, unless in fp16, gradients are reduced in place during the backward pass, with no buckets. "
            "It is for zero=2, zero=3 and fp16"
        )
    return None


@cache
def _warn_once(message: str) -> None:
    """A command may make several plans."""
    if RENDEZVOUS_VARIABLE not in os.environ:  # or the command that started this local rank has warned already
        log.warning(message)


def check_overrides(settings: TrainSettings) -> None:
    overrides = _checked(settings.deepspeed)
    if overrides.get(COMMUNICATION_TYPE) == "fp16" and settings.precision != "fp16":
        raise UserError(
            f"deepspeed.{COMMUNICATION_TYPE}=fp16 would round small gradients to zero, as only precision=fp16 scales "
            "the loss. Use bf16."
        )
    for name in overrides:
        if cause := _why_unused(name, settings):
            _warn_once(f"deepspeed.{name} has no effect: {cause}.")


def deepspeed_config(
    model: Model, stage: int, dtype: torch.dtype, clip_norm: float, overrides: dict[str, Any]
) -> dict[str, Any]:
    sizes = [parameter.numel() for parameter in model.parameters()]
    bucket = max(*sizes, min(sum(sizes), _BUCKET_ELEMENTS))
    config: dict[str, Any] = {
        # Nominal: `accumulate` says where a step ends, and losses come weighted.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": clip_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": FIRST_LOSS_SCALE_POWER, "hysteresis": 1},
        # Hundreds of micro-batches summed in 16 bits would be off by several per cent.
        "data_types": {"grad_accum_dtype": "fp32"},
        COMMUNICATION_TYPE: "fp32",
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket + bucket % 2,
        },
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},  # or every forward pass would wait for the device
    }
    for name, value in _checked(overrides).items():
        if stage in _ALLOWED[name].stages:
            section, _, leaf = name.rpartition(".")
            # DeepSpeed allocates the whole bucket, however few gradients there are to put in it.
            (config[section] if section else config)[leaf] = min(value, sum(sizes)) if name == _REDUCE_BUCKET else value
    return config
