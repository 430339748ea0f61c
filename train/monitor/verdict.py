"""Judging a run from its recorded metrics, in plain words."""

from dataclasses import dataclass

import numpy as np

from bertforge.train.monitor.health import NEAR_UNIGRAM
from bertforge.train.monitor.metrics import Row

_BAG_OF_WORDS = 1.0  # how far below the unigram loss a model gets without word order
_DIVERGED, _OVERFITTED, _STARVED = 1.0, 0.1, 0.1
_FEWEST_ROWS = 3


@dataclass(frozen=True)
class Finding:
    level: str  # good, warning or bad
    text: str


def series(rows: list[Row], name: str) -> list[tuple[float, float]]:
    return [(row["step"], row[name]) for row in rows if row.get(name) is not None]


def _smoothed(points: list[tuple[float, float]]) -> np.ndarray:
    width = max(len(points) // 20, min(len(points), 3))
    return np.convolve([value for _, value in points], np.ones(width) / width, "valid")


def _pretraining(rows: list[Row], unigram: float) -> Finding:
    validation, training = series(rows, "val_mlm_loss"), _smoothed(series(rows, "mlm_loss"))
    kind, loss = ("validation", validation[-1][1]) if validation and validation[-1][0] else ("training", training[-1])
    stands = f"The {kind} masked-LM loss is {loss:.2f}, and word frequencies alone give {unigram:.2f}."
    if training[-1] > training.min() + _DIVERGED:
        rose = f"the masked-LM loss rose from {training.min():.2f} to {training[-1]:.2f}"
        return Finding("bad", f"Diverged: {rose}. Branch from an earlier checkpoint with a lower optimizer.lr.")
    if loss > unigram - NEAR_UNIGRAM:
        return Finding(
            "bad", f"Not using context yet. {stands} If the warm-up is over, check optimizer.lr and the data."
        )
    if loss > unigram - _BAG_OF_WORDS:
        return Finding("warning", f"On the plateau where word order is ignored. {stands} Train on, or try recipe=fast.")
    return Finding("good", f"Learning from context. {stands}")


def _fine_tuning(rows: list[Row]) -> Finding:
    losses = _smoothed(series(rows, "loss"))
    course = f"the training loss went from {losses[0]:.3g} to {losses[-1]:.3g}"
    if losses[-1] < 0.95 * losses[0]:
        return Finding("good", f"Learning: {course}.")
    return Finding("bad", f"Not learning: {course}. Check optimizer.lr and the labels.")


def judge(rows: list[Row], steps_before_phase_2: int | None = None) -> list[Finding]:
    """The first finding is on learning."""
    steps = [row for row in rows if "loss" in row]
    if steps and steps[-1]["loss"] is None:
        return [
            Finding(
                "bad", "Diverged: the loss is not finite. Branch from an earlier checkpoint with a lower optimizer.lr."
            )
        ]
    if len(series(rows, "loss")) < _FEWEST_ROWS:
        return [Finding("warning", "Too early to tell: it has under three rows of metrics. Wait, or lower log_every.")]
    unigram = steps[-1].get("unigram_loss")
    findings = [_fine_tuning(rows) if unigram is None else _pretraining(rows, unigram)]
    if validation := series(rows, "val_mlm_loss"):
        if steps_before_phase_2:  # each phase validates on rows of its own length
            validation = [point for point in validation if point[0] > steps_before_phase_2] or validation
        step, best = min(validation, key=lambda point: point[1])
        if validation[-1][1] > best + _OVERFITTED:
            findings.append(Finding("warning", f"The validation loss was lower at step {step:,}: {best:.2f}."))
    if (skipped := steps[-1].get("skipped_steps", 0)) > 0.01 * steps[-1]["step"]:
        findings.append(Finding("warning", f"{skipped:,} steps were skipped, as their gradients were not finite."))
    if (waited := np.mean([row.get("data_wait") or 0 for row in steps])) > _STARVED:
        findings.append(Finding("warning", f"{waited:.0%} of the time went to waiting for data. Use a faster disk."))
    return findings
