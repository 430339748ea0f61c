"""The speed that a dry run goes by, and the words that say where it is from."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from bertforge.files.errors import UserError
from bertforge.train import hardware
from bertforge.train.budget import estimate
from bertforge.train.budget.doctors_speed import DoctorsSpeed, usual_path
from bertforge.train.budget.estimate import Machine
from bertforge.train.budget.memory import micro_batch_tokens
from bertforge.train.budget.sizing import settings_of
from bertforge.train.budget.timings import Timings
from bertforge.train.budget.work import Work, step_tokens, step_work
from bertforge.train.monitor.metrics import Row
from bertforge.train.plan import Phase, Plan
from bertforge.train.probing.probe import Probe
from bertforge.train.run_folder import RunFolder

_START_UP_SECONDS_ON_A_CPU = 10
# A probe runs in fp32, without tensor cores, and with PyTorch's kernels, of which the host launches many more.
_FP32_SHARE, _PROBE_LAYER_SECONDS = 1 / 16, 2e-3


@dataclass(frozen=True)
class Forecast:
    gpus: int
    on_gpu: bool
    timings: Timings
    start_up: float  # seconds
    basis: list[str]  # lines that say whether the speed is measured or estimated, and what is assumed
    card: hardware.Card | None = None


def _card(name: str) -> hardware.Card:
    if card := hardware.card_called(name):
        return card
    raise UserError(
        f"gpu={name} is not known. Choose from {', '.join(hardware.CARDS)}. For any other, run `bertforge doctor` "
        "on it, and set gpu=doctor."
    )


def _probe_seconds(probe: Probe, machine: Machine) -> float:
    if machine.itemsize == 2:
        card = dataclasses.replace(machine.card, tflops=_FP32_SHARE * machine.card.tflops)
        machine = dataclasses.replace(machine, card=card, itemsize=4)
    work = Work.of_rows(probe.config, probe.data.train.lengths, 0.0).scaled_to(probe.step_tokens)
    launching = probe.config.layers * _PROBE_LAYER_SECONDS
    return probe.steps_with_scoring * max(estimate.device_seconds(probe.config, work, machine), launching)


def _modelled(
    plan: Plan, probe: Probe | None, machine: Machine, on_gpu: bool, basis: list[str], links: str
) -> Forecast:
    settings = plan.settings
    sizes = [micro_batch_tokens(plan, phase, on_gpu, machine.gpus, machine.card) for phase in plan.phases]
    start_up = estimate.START_UP_SECONDS if on_gpu else _START_UP_SECONDS_ON_A_CPU
    links = f"{links} links of {machine.link_gbs:.3g} GB/s, " if machine.gpus > 1 else ""
    pauses = "validation, probes, saves" if probe else "validation, saves"
    basis = [*basis, f"It allows for {links}{pauses} and {start_up} s of start-up, but not for requeues."]
    is_slower = {
        f"zero={settings.zero}": settings.zero > 1,
        f"precision={settings.precision}": on_gpu and settings.precision == "fp32",
        "kernels=torch": on_gpu and settings.kernels == "torch",
    }
    if slower := [setting for setting, is_set in is_slower.items() if is_set]:
        basis.append(f"With {' and '.join(slower)} the run will be slower than this.")
    if settings.precision == "fp8":
        basis.append("These are the hours of bf16. What FP8 gains is not counted until the run has measured it.")
    timings = estimate.estimate_timings(plan, machine, sizes)
    if probe:
        timings = dataclasses.replace(timings, probe=_probe_seconds(probe, machine))
    return Forecast(machine.gpus, on_gpu, timings, start_up, basis, machine.card)


def _from_data_sheet(plan: Plan, probe: Probe | None, card: hardware.Card, gpus: int) -> Forecast:
    link_gbs = card.link_gbs if card.link_gbs and gpus <= estimate.GPUS_IN_A_NODE else estimate.NETWORK_GBS
    basis = [
        f"speed: estimated from the data sheet of the {card.name}, and not measured.",
        f"It assumes {estimate.PRODUCTS_SHARE:.0%} of {card.tflops:,g} TFLOP/s in matrix products, and "
        f"{estimate.BANDWIDTH_SHARE:.0%} of {card.memory_gbs:,g} GB/s from memory.",
    ]
    return _modelled(plan, probe, Machine(card, gpus, link_gbs), True, basis, "assumed")


def _from_doctor(plan: Plan, probe: Probe | None, path: Path, gpus: int | None) -> Forecast:
    speed = DoctorsSpeed.read(path)
    gpus, timed = gpus or speed.ranks, speed.config
    basis = [f"speed: measured by `doctor` on {speed.card.name}, with {timed.layers} layers of width {timed.hidden}."]
    if (timed.layers, timed.hidden) == (plan.config.layers, plan.config.hidden):
        basis.append("That covers the forward and backward passes. The update is estimated.")
    else:
        basis.append("For this model's size it is an estimate, scaled by the counts of FLOPs, bytes and launches.")
    links = "measured" if speed.knows_links_of(gpus) else "assumed"
    return _modelled(plan, probe, speed.machine(gpus), not speed.card.name.startswith("CPU"), basis, links)


def _latest_speeds(plan: Plan, folder: RunFolder) -> dict[Phase, Row]:
    """For each phase that has begun, its last row of metrics, with the ranks and device of the start that wrote it."""
    rows = [row for row in folder.metrics.read() if row.get("clock_tokens_per_second")]
    usage, found = folder.usage.read(), {}
    for phase in plan.phases:
        own = [row for row in rows if phase.steps_before < row["step"] <= phase.last_step]
        if own and (starts := [start for start in usage if start["step"] < own[-1]["step"]]):
            found[phase] = starts[-1] | own[-1]
    return found


def _from_own_metrics(plan: Plan, speeds: dict[Phase, Row], gpus: int | None) -> Forecast:
    latest_phase, latest = list(speeds.items())[-1]
    gpus = gpus or latest["ranks"]
    basis = [f"speed: measured by this run, on {latest['ranks']} x {latest['device']}, with validation and saves."]
    if gpus != latest["ranks"]:
        basis.append(f"For {gpus} GPUs it is an estimate, which takes each to be as fast as those were.")

    def measured(phase: Phase) -> float:
        return step_tokens(phase) / speeds[phase]["clock_tokens_per_second"] * speeds[phase]["ranks"] / gpus

    for_a_flop = measured(latest_phase) / step_work(plan.config, latest_phase).flops
    steps = [measured(one) if one in speeds else for_a_flop * step_work(plan.config, one).flops for one in plan.phases]
    if len(speeds) < len(plan.phases):
        basis.append("The other phase is estimated, at as many FLOPs a second.")
    timings = Timings(steps, [0.0] * len(steps))
    return Forecast(gpus, not latest["device"].startswith("CPU"), timings, 0.0, basis)


def forecast(plan: Plan, folder: RunFolder, probe: Probe | None = None) -> Forecast | None:
    """None if nothing says how fast the machine is. A run's own speed comes first, unless `gpu` names another."""
    settings = settings_of(plan)
    gpu, gpus = settings.gpu or "", settings.gpus or settings.nproc
    if gpu.lower() == "doctor" or gpu.endswith(".json"):
        return _from_doctor(plan, probe, Path(gpu).expanduser() if gpu.endswith(".json") else usual_path(), gpus)
    card = _card(gpu) if gpu else None
    if card and settings.precision == "fp8":
        hardware.require_fp8(card)
    speeds = _latest_speeds(plan, folder)
    if speeds and (not card or card is hardware.card_in(list(speeds.values())[-1]["device"])):
        return _from_own_metrics(plan, speeds, gpus)
    return _from_data_sheet(plan, probe, card, gpus or 1) if card else None
