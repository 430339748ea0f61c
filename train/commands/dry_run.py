"""`dry_run=true`: what a run would do, checked on a login node. Writes nothing and needs no GPU."""

import os
import shutil

import torch

from bertforge.files.errors import UserError
from bertforge.kernels.selection.devices import DTYPES
from bertforge.model.hf_names import count_parameters
from bertforge.train import hardware
from bertforge.train.checkpoint import checkpoints
from bertforge.train.checkpoint.saver import disk_needed
from bertforge.train.plan import Plan
from bertforge.train.run_folder import RunFolder


def _memory_estimates(plan: Plan) -> list[str]:
    settings, config, ranks = plan.settings, plan.config, plan.settings.nproc or 1
    device = "cpu" if settings.device == "cpu" else "cuda"
    dtype = DTYPES.get(settings.precision, torch.float32 if device == "cpu" else torch.bfloat16)
    usual_kernels = "torch" if device == "cpu" else "triton"
    kernels = usual_kernels if settings.kernels == "auto" else settings.kernels
    compute = hardware.ComputeSetup(device, dtype, kernels, settings.activation_checkpointing)
    state = hardware.state_bytes(config, compute, ranks) / 2**30
    machine = f"device={device}, {dtype}, nproc={ranks}"
    lines = [f"estimated memory a rank ({machine}): {state:.1f} GiB of weights and optimizer"]
    for phase in plan.phases:
        objective = phase.objective
        tokens = settings.micro_batch_tokens or hardware.MAX_TOKENS[device]
        tokens = min(tokens, -(-phase.batch_size // ranks) * objective.seq_len)
        activations = tokens * hardware.activation_bytes(config, objective.seq_len, objective.mask_rate, compute)
        total = state + activations / 2**30
        lines.append(f"  length {objective.seq_len}: {total:.1f} GiB with micro-batches of {tokens:,} tokens")
    return lines


def describe_run(plan: Plan, folder: RunFolder) -> str:
    nearest = next(path for path in (folder.path.absolute(), *folder.path.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"out={folder.path} cannot be written, because of {nearest}. Choose another out.")
    checkpoint = checkpoints.latest_valid(folder.checkpoints) or plan.branch_point()
    if plan.init:
        plan.init.weights(plan.config, plan.tokenizer)

    config = plan.config
    first_weights = plan.init.source.name if plan.init else "random weights"
    start = f"resumes from {checkpoint}" if checkpoint else f"starts from {first_weights}"
    lines = [f"{count_parameters(config):,} parameters: {config.layers} layers of width {config.hidden}"]
    lines.append("this run is finished" if folder.is_finished else start)
    for phase in plan.phases:
        lines += [phase.describe(), *(f"warning: {warning}" for warning in phase.objective.warnings(phase.batch_size))]
    lines += _memory_estimates(plan)
    needed, free = disk_needed(config, plan.settings.checkpoint, len(plan.phases)), shutil.disk_usage(nearest).free
    lines.append(f"disk: up to {needed / 1e9:.3g} GB, of {free / 1e9:.3g} GB free")
    return "\n".join(lines)
