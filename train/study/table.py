"""The study's results: one row for each model, with every task at its best learning rate."""

import statistics
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError
from bertforge.files.text import read_json
from bertforge.tasks.commands.evaluate import SCORES
from bertforge.tasks.data.examples import Scores
from bertforge.tasks.kinds.glue import GLUE
from bertforge.train.budget.spending import spent_before
from bertforge.train.run_folder import RunFolder
from bertforge.train.study.jobs import AVERAGED, BASELINE, Study

Result = dict[str, Any]


def task_score(task: str, scores: Scores) -> float:
    """As GLUE counts it: the mean of a task's two metrics, or of MNLI's two dev sets."""
    names = ("matthews",) if task == "cola" else GLUE[task].metrics
    dev_sets = [scores, scores["mismatched"]] if "mismatched" in scores else [scores]
    return statistics.fmean(one[name] for one in dev_sets for name in names)


def _summary(by_seed: list[float]) -> Result:
    return {"score": statistics.fmean(by_seed), "spread": statistics.stdev(by_seed), "by_seed": by_seed}


def _scores_in(run: Path) -> Scores:
    if not (run / SCORES).is_file():
        raise UserError(f"{run} has no scores yet. Read the study's logs, and submit it again to go on.")
    return read_json(run / SCORES)


def _task_result(study: Study, model: str, task: str) -> Result:
    tried = [
        {"lr": lr} | _summary([task_score(task, _scores_in(run)) for run in study.seeds_of(model, lr, task)])
        for lr in sorted(study.settings.lrs)
    ]
    return max(tried, key=lambda one: one["score"]) | {"tried": tried}


def model_result(study: Study, model: str) -> Result:
    tasks = {task: _task_result(study, model, task) for task in study.tasks if task in AVERAGED}
    means = [statistics.fmean(scores) for scores in zip(*(one["by_seed"] for one in tasks.values()), strict=True)]
    gpu_hours = None if model == BASELINE else spent_before(RunFolder(str(study.run_of(model))), None)
    return {"gpu_hours": gpu_hours, "tasks": tasks, "mean": _summary(means)}


def as_markdown(study: Study, results: dict[str, Result]) -> str:
    settings, tasks = study.settings, [GLUE[task].folder for task in results[BASELINE]["tasks"]]
    rows = [["model", "GPU-hours", *tasks, f"mean of {len(tasks)}"]]
    for model, result in results.items():
        start = [settings.baseline, ""] if model == BASELINE else [model, f"{result['gpu_hours']:.3g}"]
        cells = [f"{one['score']:.1f} ± {one['spread']:.1f}" for one in (*result["tasks"].values(), result["mean"])]
        rows.append(start + cells)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    rates = ", ".join(f"{lr:g}" for lr in settings.lrs)
    lines += ["", f"Dev scores: the mean and standard deviation of {settings.seeds} seeds, at the best lr of {rates}."]
    if settings.trial_steps:
        lines.append(f"This is a rehearsal with trial_steps={settings.trial_steps}, and its scores mean nothing.")
    return "\n".join(lines) + "\n"
