"""`bertforge report`: runs as one HTML page that needs no network and no script."""

import logging
from collections import Counter
from dataclasses import dataclass
from html import escape
from pathlib import Path

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.train.monitor.charts import COLOURS, Line, line_chart, short_number
from bertforge.train.monitor.metrics import Row
from bertforge.train.monitor.verdict import judge, series
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import ReportSettings

log = logging.getLogger(__name__)

_OPENING = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="bertforge report">'
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 1500px; margin: 1.5em auto; padding: 0 1em; }
h1 { font-size: 1.5em; } h2 { font-size: 1.15em; margin-top: 1.6em; } h3 { font-size: 1em; margin: 1em 0 .3em; }
h3, .key { overflow-wrap: anywhere; }
i { display: inline-block; width: 1.4em; height: .35em; margin-right: .5em; vertical-align: middle; }
.key span { margin-right: 1.5em; }
.finding { margin: .25em 0; padding: .3em .7em; border-left: 4px solid; }
.good { border-color: #2b8a3e; } .warning { border-color: #f08c00; } .bad { border-color: #e03131; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 1em; }
.wide { overflow-x: auto; } table { border-collapse: collapse; }
th, td { padding: .3em .8em; text-align: right; white-space: nowrap; border-bottom: 1px solid #8884; }
th:first-child { text-align: left; padding-left: 0; }
"""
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


@dataclass(frozen=True)
class _Run:
    name: str
    colour: str
    rows: list[Row]
    events: list[Row]
    is_finished: bool

    @property
    def label(self) -> str:
        return f'<i style="background:{self.colour}"></i>{escape(self.name)}'

    def lines(self, metric: str, factor: float) -> list[Line]:
        is_pretraining = any("mlm_loss" in row or "val_mlm_loss" in row for row in self.rows)
        if (metric == "loss" and is_pretraining) or (metric == "nsp_loss" and not series(self.rows, "nsp_accuracy")):
            return []
        kinds = {"training": (metric, "solid"), "validation": (f"val_{metric}", "dotted")}
        kinds |= {"unigram level": ("unigram_loss", "dashed")} if metric == "mlm_loss" else {}
        # A step whose rows were all cut short has no pairs, and logs their loss as zero.
        rows = [row for row in self.rows if metric != "nsp_loss" or row.get("nsp_accuracy", 0) is not None]
        faint = "70" * bool(series(rows, f"val_{metric}"))
        return [
            Line(f"{self.name}: {kind}", points, self.colour + faint * (style == "solid"), style)
            for kind, (name, style) in kinds.items()
            if (points := [(step, factor * value) for step, value in series(rows, name)])
        ]


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.1f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def _time_spent(run: _Run) -> dict[str, str]:
    steps = [row for row in run.rows if row.get("tokens") and row.get("tokens_per_second")]
    spent: Counter[str] = Counter()
    # A branch starts with tokens that another run spent its time on.
    first_step = next((event["step"] for event in run.events), 0)
    before = 0 if not (steps and first_step) else steps[0]["tokens"] * first_step / steps[0]["step"]
    for row in steps:
        seconds, before = (row["tokens"] - before) / row["tokens_per_second"], row["tokens"]
        spent.update(steps=seconds * (1 - row["data_wait"]), data=seconds * row["data_wait"])
    for event in run.events:
        spent[event["event"]] += event["seconds"]
    starts = [event for event in run.events if event["event"] == "start"]
    repeated = sum(event["lost_steps"] for event in starts)
    spent["again"] = spent["steps"] * repeated / max(steps[-1]["step"] - first_step, 1) if steps else 0  # type: ignore[assignment]
    columns = {"steps": "Steps", "data": "Waiting for data", "validation": "Validation", "save": "Saves"}
    columns |= {"start": "Start-up", "again": "Steps done again"}
    shares = {
        title: f"{_duration(spent[name])} ({spent[name] / (spent.total() or 1):.0%})" for name, title in columns.items()
    }
    return shares | {"Restarts": str(max(len(starts) - 1, 0))}


def _findings(run: _Run) -> str:
    last = next((row for row in reversed(run.rows) if "loss" in row), {"step": 0})
    tokens = f", {short_number(last['tokens'])} tokens" if last.get("tokens") else ""
    state = f"{'finished' if run.is_finished else 'not finished'}; step {last['step']:,}{tokens}"
    findings = (f'<p class="finding {one.level}">{escape(one.text)}</p>' for one in judge(run.rows))
    return f'<h3>{run.label} <span style="font-weight:normal">({state})</span></h3>{"".join(findings)}'


def _page(runs: list[_Run]) -> str:
    drawn = {title: [line for run in runs for line in run.lines(*metric)] for title, metric in _CHARTS.items()}
    times = [_time_spent(run) for run in runs]
    heading = "".join(f"<th>{name}</th>" for name in ("Run", *times[0]))
    table = "".join(
        f"<tr><th>{run.label}</th>{''.join(f'<td>{cell}</td>' for cell in own.values())}</tr>"
        for run, own in zip(runs, times, strict=True)
    )
    return f"""{_OPENING}
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(", ".join(run.name for run in runs))} · Bertforge</title><style>{_STYLE}</style>
<h1>Training report</h1>
{"".join(map(_findings, runs))}
<h2>Curves</h2>
<p class="key">{"".join(f"<span>{run.label}</span>" for run in runs)}<br>
Plain lines are training, lines with dots are validation, and the dashed one is the unigram level.</p>
<div class="charts">{"".join(line_chart(title, lines) for title, lines in drawn.items() if lines)}</div>
<h2>Where the time went</h2>
<div class="wide"><table><tr>{heading}</tr>{table}</table></div>
<p>Time in a queue is not counted, and that of steps done again after a restart is an estimate.</p>
</html>
"""


def run(settings: ReportSettings) -> None:
    folders = [RunFolder(name) for name in settings.runs]
    names = [folder.path.resolve().name for folder in folders]
    runs = []
    for index, (folder, name) in enumerate(zip(folders, names, strict=True)):
        folder.read_record()
        name, colour = name if names.count(name) == 1 else str(folder.path), COLOURS[index % len(COLOURS)]
        runs.append(_Run(name, colour, folder.metrics.read(), folder.events.read(), folder.is_finished))
    out = Path(settings.out).expanduser() if settings.out else folders[0].path
    out = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    if out.exists() and not out.read_bytes().startswith(_OPENING.encode()):
        raise UserError(f"{out} exists, and is no earlier report. Choose another out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    outputs.write_text(out, _page(runs))
    for one in runs:
        log.info("%s: %s", one.name, " ".join(finding.text for finding in judge(one.rows)))
    print(out)
