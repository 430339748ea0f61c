"""The memory that a rank would take, estimated with no device at hand."""

import torch

from bertforge.kernels.selection.devices import DTYPES
from bertforge.train import hardware
from bertforge.train.plan import Phase, Plan


def _compute_setup(plan: Plan, on_gpu: bool) -> hardware.ComputeSetup:
    settings = plan.settings
    dtype = DTYPES.get(settings.precision, torch.bfloat16 if on_gpu else torch.float32)
    usual_kernels = "triton" if on_gpu else "torch"
    kernels = usual_kernels if settings.kernels == "auto" else settings.kernels
    device, fp8 = "cuda" if on_gpu else "cpu", settings.precision == "fp8"
    return hardware.ComputeSetup(device, dtype, kernels, settings.activation_checkpointing, fp8)


def micro_batch_tokens(plan: Plan, phase: Phase, on_gpu: bool, ranks: int, card: hardware.Card | None) -> int:
    """As a run would choose it without tuning."""
    compute, objective = _compute_setup(plan, on_gpu), phase.objective
    tokens = hardware.MAX_TOKENS[compute.device]
    if card:
        shape = plan.config, objective.seq_len, objective.mask_rate
        tokens = min(tokens, hardware.tokens_within(card.memory_gib * 2**30, *shape, compute, ranks))
    own_rows = -(-phase.batch_size // ranks)
    return min(plan.settings.micro_batch_tokens or tokens, own_rows * objective.seq_len)


def describe_memory(plan: Plan, on_gpu: bool, ranks: int, card: hardware.Card | None) -> list[str]:
    config, compute = plan.config, _compute_setup(plan, on_gpu)
    state = (hardware.state_bytes(config, compute, ranks) + hardware.teacher_bytes(config, compute)) / 2**30
    machine = f"device={compute.device}, {compute.dtype}, ranks={ranks}"
    lines = [f"estimated memory a rank ({machine}): {state:.1f} GiB of weights and optimizer"]
    for phase in plan.phases:
        objective, tokens = phase.objective, micro_batch_tokens(plan, phase, on_gpu, ranks, card)
        activations = tokens * hardware.activation_bytes(config, objective.seq_len, objective.mask_rate, compute)
        total = state + activations / 2**30
        lines.append(f"  length {objective.seq_len}: {total:.1f} GiB with micro-batches of {tokens:,} tokens")
    return lines
