"""`dry_run=true`: what a run would do and cost, checked on a login node. Writes nothing and needs no GPU."""

import os
import shutil
from pathlib import Path

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.model.hf_names import count_parameters
from bertforge.preprocessing.shards.cache import cache_folder
from bertforge.train.budget.forecast import Forecast, forecast
from bertforge.train.budget.memory import describe_memory
from bertforge.train.budget.sizing import fit_to_hours, settings_of
from bertforge.train.budget.spending import spent_before
from bertforge.train.budget.waste import waste_warnings
from bertforge.train.budget.work import step_tokens, step_work
from bertforge.train.checkpoint import checkpoints
from bertforge.train.checkpoint.saver import disk_needed
from bertforge.train.plan import Plan
from bertforge.train.probing.probe import Probe, count_probes, describe_probes, prepare_probe
from bertforge.train.run_folder import RunFolder

_HOW_TO_GET_HOURS = "add gpu=h100 or another card, or gpu=doctor after `bertforge doctor`, and gpus=8 for how many"
_MOST_FOR_PROBES = 0.1  # of a run's time


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _cost_row(name: str, flops: float, seconds: float, speed: Forecast | None, more: str = "") -> str:
    row = f"  {name:<20}{f'{flops:.2e}' if flops else '':>10}"
    if speed:
        row += f"{_figure(seconds / 3600):>10}{_figure(seconds * speed.gpus / 3600):>12}{more:>17}"
    return row.rstrip()


def _cost_table(plan: Plan, speed: Forecast | None, step: int) -> list[str]:
    """Of the whole run, and of what is left of it after `step`."""
    title = f"cost on {speed.gpus:,} GPU{'s' * (speed.gpus > 1)}" if speed else "cost"
    lines = [f"{title:<22}{'FLOPs':>10}" + (f"{'hours':>10}{'GPU-hours':>12}{'tokens/s a GPU':>17}" if speed else "")]
    step_flops = [step_work(plan.config, phase).flops for phase in plan.phases]
    step_seconds = speed.timings.per_step(plan) if speed else [0.0] * len(plan.phases)
    once = speed.start_up + speed.timings.once(plan, is_at_first_step=True) if speed else 0.0
    for number, (phase, flops, seconds) in enumerate(zip(plan.phases, step_flops, step_seconds, strict=True), 1):
        rate = f"{step_tokens(phase) / seconds / speed.gpus:,.0f}" if speed else ""
        name = f"phase {number}, length {phase.objective.seq_len}"
        lines.append(_cost_row(name, phase.steps * flops, phase.steps * seconds, speed, rate))
    if speed:
        lines.append(_cost_row("start-up and end", 0, once, speed))
    totals = {"in all": 0} | ({f"after step {step:,}": step} if 0 < step < plan.last_step else {})
    for name, done in totals.items():
        left = [min(max(phase.last_step - done, 0), phase.steps) for phase in plan.phases]
        flops = sum(steps * one for steps, one in zip(left, step_flops, strict=True))
        seconds = sum(steps * one for steps, one in zip(left, step_seconds, strict=True))
        lines.append(_cost_row(name, flops, seconds + once, speed))
    if not speed:
        return [*lines, f"For hours, {_HOW_TO_GET_HOURS}."]
    return [*lines, speed.basis[0], *(f"  {line}" for line in speed.basis[1:])]


def _unsized_phases(plan: Plan) -> list[str]:
    lines = []
    for phase in plan.phases:
        work = step_work(plan.config, phase)
        steps = f"steps of {phase.batch_size:,} rows at lr {phase.schedule.lr:g}"
        lines.append(
            f"length {phase.objective.seq_len}: {steps}, each {work.tokens:,.0f} tokens and {work.flops:.2e} FLOPs"
        )
    return [*lines, f"The run will measure how many steps fit in gpu_hours. To estimate that now, {_HOW_TO_GET_HOURS}."]


def _probe_lines(probe: Probe, plan: Plan, speed: Forecast | None) -> list[str]:
    lines = [describe_probes(probe, plan), f"  rank 0 needs an estimated {probe.memory / 2**30:.1f} GiB for the copy"]
    if speed and speed.timings.probe:
        timings, count = speed.timings, count_probes(plan)
        in_steps = sum(phase.steps * one for phase, one in zip(plan.phases, timings.per_step(plan), strict=True))
        share = count * timings.probe / (speed.start_up + timings.once(plan, is_at_first_step=True) + in_steps)
        cost = f"an estimated {_figure(timings.probe)} s each, and {share:.1%} of the hours above"
        lines.append(f"  {count:,} in all, at {cost}")
        if share > _MOST_FOR_PROBES:
            lines.append("warning: probes take much of this run. Probe less often, or lower probe.examples.")
    return lines


def _writable_parent(folder: RunFolder) -> Path:
    nearest = next(path for path in (folder.path.absolute(), *folder.path.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"out={folder.path} cannot be written, because of {nearest}. Choose another out.")
    return nearest


def describe_run(plan: Plan, folder: RunFolder) -> str:
    nearest, plan = _writable_parent(folder), folder.with_stored_steps(plan)
    checkpoint = checkpoints.latest_valid(folder.checkpoints) or plan.branch_point()
    if plan.init:
        plan.init.weights(plan.config, plan.tokenizer)

    settings, config = settings_of(plan), plan.config
    probe = prepare_probe(settings.probe, plan)
    first_weights = plan.init.source.name if plan.init else "random weights"
    start = f"resumes from {checkpoint}" if checkpoint else f"starts from {first_weights}"
    lines = [f"{count_parameters(config):,} parameters: {config.layers} layers of width {config.hidden}"]
    lines.append("this run is finished" if folder.is_finished else start)
    if spent := spent_before(folder, checkpoint if plan.resume_from else None):
        lines.append(f"spent so far: {_figure(spent)} GPU-hours")

    speed = forecast(plan, folder, probe)
    if speed and not plan.is_sized:
        try:
            plan = fit_to_hours(plan, speed.timings, speed.gpus, spent + speed.start_up * speed.gpus / 3600, checkpoint)
        except UserError as error:
            raise UserError(f"by this estimate, {error}") from None
        lines.append("the steps below are estimated: the run will measure how many fit in gpu_hours")
    if plan.is_sized:
        lines += [phase.describe() for phase in plan.phases]
        lines += plan.describe_stages()
        lines += _cost_table(plan, speed, checkpoints.read_state(checkpoint)["step"] if checkpoint else 0)
    else:
        lines += _unsized_phases(plan)
    if probe:
        lines += _probe_lines(probe, plan, speed)

    gpus = speed.gpus if speed else settings.gpus or settings.nproc or 1
    on_gpu = speed.on_gpu if speed else settings.device != "cpu"
    lines += describe_memory(plan, on_gpu, gpus, speed.card if speed else None)
    stages = len(plan.phases) + bool(plan.before_decay)
    needed, free = disk_needed(config, settings.checkpoint, stages), shutil.disk_usage(nearest).free
    lines.append(f"disk: up to {needed / 1e9:.3g} GB, of {free / 1e9:.3g} GB free")
    if stores.is_url(settings.data):
        lines.append(f"cache: up to {settings.cache.gb:g} GB on each node, in {cache_folder(settings.cache.folder)}")
    warnings = [warning for phase in plan.phases for warning in phase.objective.warnings(phase.batch_size)]
    return "\n".join([*lines, *(f"warning: {one}" for one in [*warnings, *waste_warnings(plan, gpus, on_gpu)])])
