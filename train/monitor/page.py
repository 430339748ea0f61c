"""The report's page: what goes into report.html's template."""

from dataclasses import dataclass
from importlib import resources

import jinja2
import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from bertforge.train.monitor import costs
from bertforge.train.monitor.charts import Line, line_chart
from bertforge.train.monitor.comparison import compare
from bertforge.train.monitor.history import History, Points, detection_gains, series
from bertforge.train.monitor.verdict.findings import Finding
from bertforge.train.monitor.verdict.judge import judge

COLOURS = ("#0b6bcb", "#d9480f", "#2b8a3e", "#9c36b5", "#0c8599", "#c2255c", "#8a6d00", "#495057")
_AXIS_TITLES = {"step": "step", "tokens": "tokens", "gpu_hours": "GPU-hours"}


@dataclass(frozen=True)
class _Chart:
    title: str
    metric: str
    factor: float = 1
    baseline: str | None = None  # the metric that is dashed
    objectives: tuple[str | None, ...] = ()  # only their runs are drawn, if any are named; a fine-tune's is None


_LOWEST_GAIN = -0.05  # the first steps are far above the baseline, and would flatten the rest of the curve
_WITH_OWN_HEAD = ("mlm", "distill")
_TASK_SCORES = ("accuracy", "f1", "micro_f1", "exact_match", "matthews", "pearson")
_CHARTS = (
    _Chart("Probe score", "probe_score", baseline="probe_baseline"),
    _Chart("Masked-LM loss", "mlm_loss", baseline="unigram_loss", objectives=_WITH_OWN_HEAD),
    _Chart("Masked-LM accuracy, %", "mlm_accuracy", 100, objectives=_WITH_OWN_HEAD),
    _Chart("Pair loss", "nsp_loss"),
    _Chart("Pair accuracy, %", "nsp_accuracy", 100),
    _Chart("Detection loss", "rtd_loss", baseline="rtd_baseline"),
    _Chart("Detection loss, % below its baseline", "rtd_gain", 100),
    _Chart("Replaced tokens caught, %", "rtd_recall", 100),
    _Chart("Tokens replaced, %", "replaced_share", 100),
    _Chart("Generator's masked-LM loss", "mlm_loss", baseline="unigram_loss", objectives=("rtd",)),
    _Chart("Relation loss", "relation_loss"),
    _Chart("Task loss", "loss", objectives=(None,)),
    *(_Chart(f"Task {name}", name) for name in _TASK_SCORES),
    _Chart("Learning rate", "lr"),
    _Chart("Gradient norm", "grad_norm"),
    _Chart("FP8 values that saturate, a million", "fp8_saturated", 1e6),
    _Chart("FP8 values that underflow, %", "fp8_underflowed", 100),
    _Chart("Tokens a second", "tokens_per_second"),
    _Chart("Tokens a second on the clock", "clock_tokens_per_second"),
    _Chart("Waiting for data, % of the time", "data_wait", 100),
)


@dataclass(frozen=True)
class _Shown:
    """A run, as the template has it."""

    name: str
    colour: str
    status: str
    findings: list[Finding]
    time_spent: dict[str, str]


def status(run: History) -> str:
    last = run.last_training
    of_all = f" of {run.last_step:,}" if run.last_step and not run.is_finished else ""
    parts = [f"step {last['step']:,}{of_all}"]
    if last.get("tokens"):
        parts.append(f"{last['tokens']:,} tokens")
    hours_left = None if run.is_finished else costs.hours_left(run)
    parts += costs.spent_and_left(last.get("gpu_hours"), hours_left)
    if last.get("gpu_hours") is None:
        parts.append("GPU-hours unknown")
    if hours_left is None and not run.is_finished:
        parts.append("time left unknown")
    return f"{'finished' if run.is_finished else 'not finished'}; {', '.join(parts)}"


def _colours(count: int) -> list[str]:
    if count <= len(COLOURS):
        return list(COLOURS[:count])
    return [to_hex(colour) for colour in matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, count))]


def _points(run: History, name: str) -> Points:
    if name.endswith("rtd_gain"):
        gains = detection_gains(run.rows, name.removesuffix("rtd_gain"))
        return [(step, max(gain, _LOWEST_GAIN)) for step, gain in gains]
    if name.endswith("nsp_loss"):
        # A step whose rows were all cut short has no pairs, and logs their loss as zero.
        with_pairs = [row for row in run.rows if row.get("nsp_accuracy", 0) is not None]
        return series(with_pairs, name) if series(run.rows, "nsp_accuracy") else []
    return series(run.rows, name)


def _lines(run: History, colour: str, axis: str, chart: _Chart) -> list[Line]:
    if chart.objectives and run.objective not in chart.objectives:
        return []
    metric = chart.metric
    faint = f"{colour}70" if _points(run, f"val_{metric}") else colour  # beside validation
    looks = {metric: (faint, "o-" if metric == "probe_score" else "-"), f"val_{metric}": (colour, "o-")}
    if chart.baseline:
        looks[chart.baseline] = (colour, "--")
    lines = []
    for name, look in looks.items():
        if points := run.against(axis, [(step, chart.factor * value) for step, value in _points(run, name)]):
            lines.append(Line(name, points, *look))
    return lines


def render_page(runs: list[History], axis: str) -> str:
    coloured = list(zip(runs, _colours(len(runs)), strict=True))
    charts = []
    for chart in _CHARTS:
        if lines := [line for run, colour in coloured for line in _lines(run, colour, axis, chart)]:
            charts.append(line_chart(chart.title, lines, _AXIS_TITLES[axis]))
    has_probes = any(event["event"] == "probe" for run in runs for event in run.events)
    shown = [
        _Shown(run.name, colour, status(run), judge(run), costs.time_spent(run, has_probes)) for run, colour in coloured
    ]
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(
        runs=shown,
        comparison=compare(runs),
        charts=charts,
        has_pretraining=not all(run.is_finetune for run in runs),
        with_moving_masks=[
            run.name for run in runs if run.settings.get("mask_rate_end") and series(run.rows, "mlm_loss")
        ],
        not_drawn=[run.name for run in runs if run.training and not series(run.training, axis)],
        axis=_AXIS_TITLES[axis],
    )
