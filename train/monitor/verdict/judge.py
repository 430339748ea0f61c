"""All the findings on a run, in the order in which they are shown."""

import numpy as np

from bertforge.train.monitor.history import History, series
from bertforge.train.monitor.verdict.divergence import diverged, not_finite
from bertforge.train.monitor.verdict.findings import Finding
from bertforge.train.monitor.verdict.fine_tuning import by_scores, by_task_loss
from bertforge.train.monitor.verdict.pretraining import by_objective, on_validation
from bertforge.train.monitor.verdict.probes import on_probes

_STARVED = 0.1
_FEWEST_ROWS = 3


def _too_early(run: History) -> Finding | None:
    if not series(run.rows, "loss") and run.is_finished:
        return Finding("warning", "It is finished, but its metrics.jsonl is missing or empty.")
    if run.is_finished or len(series(run.rows, "loss")) >= _FEWEST_ROWS:
        return None
    return Finding("warning", "Too early to tell: it has under three rows of metrics. Wait, or lower log_every.")


def _on_learning(run: History) -> list[Finding | None]:
    if run.scores:
        return [by_scores(run, run.scores)]
    if trouble := not_finite(run):
        return [trouble]
    if too_early := _too_early(run):
        return [too_early, on_validation(run)]
    if run.is_finetune:
        return [by_task_loss(run)]
    if trouble := diverged(run):
        return [trouble]
    return [*by_objective(run), on_validation(run)]


def judge(run: History) -> list[Finding]:
    """The first finding is on learning."""
    findings, last = [finding for finding in (*_on_learning(run), on_probes(run)) if finding], run.last_training
    if (skipped := last.get("skipped_steps", 0)) > 0.01 * last["step"]:
        findings.append(Finding("warning", f"{skipped:,} steps were skipped, as their gradients were not finite."))
    waits = [row.get("data_wait") or 0 for row in run.training]
    if waits and not run.is_finetune and (waited := np.mean(waits)) > _STARVED:  # a task's examples are in memory
        when = "Next time, put" if run.is_finished else "Put"
        advice = f"{when} the shards on a faster disk."
        findings.append(Finding("warning", f"{waited:.0%} of the time went to waiting for data. {advice}"))
    return findings
