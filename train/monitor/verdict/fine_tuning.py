"""The verdict on a fine-tune: by its scores, and until it has any, by its loss."""

import math

from bertforge.train.monitor.history import History, series
from bertforge.train.monitor.metrics import Row
from bertforge.train.monitor.verdict.findings import Finding, smoothed, wait_for_warmup

_CORRELATIONS = ("matthews", "pearson", "spearman")


def _sampling_error(name: str, score: float, baseline: float, examples: int) -> float:
    """Roughly two standard errors of a score out of 100."""
    middle = min(max((score + baseline) / 2, 0), 100)
    spread = 100 if name in _CORRELATIONS else math.sqrt(middle * (100 - middle))
    return 2 * spread / math.sqrt(examples)


def by_scores(run: History, scores: Row) -> Finding:
    name, baseline = next(iter(scores["baseline"].items()))
    score, examples = scores[name], scores["examples"]
    stands = f"The dev {name} is {score:.2f} on {examples:,} examples, and the baseline's is {baseline:.2f}."
    remedies = "freeze=false" if run.settings.get("freeze") else "another optimizer.lr or more steps"
    advice = f"Check the labels, and try {remedies} in a new out."
    if scores.get("constant_prediction"):
        return Finding("bad", f"Gives one answer to every example. {stands} {advice}")
    if score <= baseline:
        return Finding("bad", f"No better than the baseline. {stands} {advice}")
    if score - baseline < _sampling_error(name, score, baseline, examples):
        return Finding("warning", f"Above the baseline by no more than chance could give. {stands}")
    return Finding("good", f"Better than the baseline. {stands}")


def by_task_loss(run: History) -> Finding:
    if run.is_finished:
        return Finding("warning", "Trained, but not scored. If the command has ended, run it again to score the model.")
    losses = smoothed(series(run.rows, "loss"))
    course = f"the training loss went from {losses[0]:.3g} to {losses[-1]:.3g}"
    if losses[-1] < 0.95 * losses[0]:
        return Finding("good", f"Learning: {course}.")
    if wait := wait_for_warmup(run):
        return Finding("warning", f"Not learning yet: {course}. {wait}")
    return Finding("bad", f"Not learning: {course}. Check optimizer.lr and the labels.")
