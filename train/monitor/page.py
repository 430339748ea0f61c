"""The report's page: what goes into report.html's template."""

from collections import defaultdict
from dataclasses import dataclass
from importlib import resources

import jinja2

from bertforge.train.monitor.charts import Line, line_chart
from bertforge.train.monitor.metrics import Row
from bertforge.train.monitor.verdict import Finding, judge, series

COLOURS = ("#0b6bcb", "#d9480f", "#2b8a3e", "#9c36b5", "#0c8599", "#c2255c", "#8a6d00", "#495057")
# title: (metric, factor)
_CHARTS = {
    "Masked-LM loss": ("mlm_loss", 1),
    "Masked-LM accuracy, %": ("mlm_accuracy", 100),
    "Pair loss": ("nsp_loss", 1),
    "Pair accuracy, %": ("nsp_accuracy", 100),
    "Task loss": ("loss", 1),
    **{f"Task {name}": (name, 1) for name in ("accuracy", "f1", "exact_match", "matthews", "pearson")},
    "Learning rate": ("lr", 1),
    "Gradient norm": ("grad_norm", 1),
    "Tokens a second": ("tokens_per_second", 1),
    "Tokens a second on the clock": ("clock_tokens_per_second", 1),
    "Waiting for data, % of the time": ("data_wait", 100),
}
_TIME_COLUMNS = {"steps": "Steps", "data": "Waiting for data", "validation": "Validation", "save": "Saves"}
_TIME_COLUMNS |= {"start": "Start-up", "again": "Steps done again"}


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@dataclass(frozen=True)
class Run:
    name: str
    colour: str
    rows: list[Row]
    events: list[Row]
    is_finished: bool
    steps_before_phase_2: int | None

    @property
    def findings(self) -> list[Finding]:
        return judge(self.rows, self.steps_before_phase_2)

    @property
    def status(self) -> str:
        last = next((row for row in reversed(self.rows) if "loss" in row), {"step": 0})
        tokens = f", {last['tokens']:,} tokens" if last.get("tokens") else ""
        return f"{'finished' if self.is_finished else 'not finished'}; step {last['step']:,}{tokens}"

    @property
    def time_spent(self) -> dict[str, str]:
        steps = [row for row in self.rows if row.get("tokens") and row.get("tokens_per_second")]
        starts = [event for event in self.events if event["event"] == "start"]
        spent: dict[str, float] = defaultdict(float)
        for event in self.events:
            spent[event["event"]] += event["seconds"]
        if steps:
            # A branch starts with tokens that another run spent its time on.
            first_step = self.events[0]["step"] if self.events else 0
            tokens_before = steps[0]["tokens"] * first_step / steps[0]["step"]
            for row in steps:
                seconds, tokens_before = (row["tokens"] - tokens_before) / row["tokens_per_second"], row["tokens"]
                spent["steps"] += seconds * (1 - row["data_wait"])
                spent["data"] += seconds * row["data_wait"]
            lost_steps = sum(event["lost_steps"] for event in starts)
            spent["again"] = spent["steps"] * lost_steps / max(steps[-1]["step"] - first_step, 1)
        total = sum(spent.values()) or 1
        cells = {title: f"{_duration(spent[key])} ({spent[key] / total:.0%})" for key, title in _TIME_COLUMNS.items()}
        return cells | {"Restarts": str(max(len(starts) - 1, 0))}

    def lines(self, metric: str, factor: float) -> list[Line]:
        is_pretraining = any("mlm_loss" in row or "val_mlm_loss" in row for row in self.rows)
        if (metric == "loss" and is_pretraining) or (metric == "nsp_loss" and not series(self.rows, "nsp_accuracy")):
            return []
        # A step whose rows were all cut short has no pairs, and logs their loss as zero.
        rows = [row for row in self.rows if metric != "nsp_loss" or row.get("nsp_accuracy", 0) is not None]
        training_colour = (
            f"{self.colour}70" if series(rows, f"val_{metric}") else self.colour
        )  # faint beside validation
        looks = {metric: (training_colour, "-"), f"val_{metric}": (self.colour, "o-")}
        if metric == "mlm_loss":
            looks["unigram_loss"] = (self.colour, "--")
        points = {name: [(step, factor * value) for step, value in series(rows, name)] for name in looks}
        return [Line(name, points[name], *look) for name, look in looks.items() if points[name]]


def render_page(runs: list[Run]) -> str:
    lines = {title: [line for run in runs for line in run.lines(*metric)] for title, metric in _CHARTS.items()}
    charts = [line_chart(title, own) for title, own in lines.items() if own]
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(runs=runs, charts=charts)
