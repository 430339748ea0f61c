"""What a run has recorded, as the report reads it. The run may be unfinished, or from an earlier release."""

from dataclasses import dataclass, field

import numpy as np

from bertforge.train.monitor.health import detection_gain
from bertforge.train.monitor.metrics import Row

Points = list[tuple[float, float]]


def series(rows: list[Row], name: str) -> Points:
    return [(row["step"], row[name]) for row in rows if row.get(name) is not None]


def detection_gains(rows: list[Row], prefix: str = "") -> Points:
    gains = [detection_gain(row.get(f"{prefix}rtd_loss"), row.get(f"{prefix}rtd_baseline")) for row in rows]
    return [(row["step"], gain) for row, gain in zip(rows, gains, strict=True) if gain is not None]


def _is_validation(row: Row) -> bool:
    return any(name.startswith("val_") for name in row)


@dataclass(frozen=True)
class History:
    name: str
    rows: list[Row]
    events: list[Row] = field(default_factory=list)
    settings: Row = field(default_factory=dict)  # by dotted name, as resolved: the model's sizes, the steps
    fingerprints: tuple[str, ...] = ()  # of each phase's data
    steps_before_phase_2: int | None = None
    checkpoints: tuple[int, ...] = ()  # their steps
    scores: Row | None = None  # a fine-tune's scores.json
    is_finished: bool = False

    @property
    def is_finetune(self) -> bool:
        return "task" in self.settings

    @property
    def objective(self) -> str | None:
        """None for a fine-tune."""
        return None if self.is_finetune else self.settings.get("objective.name", "mlm")

    @property
    def probes(self) -> list[Row]:
        return [row for row in self.rows if row.get("probe_score") is not None]

    @property
    def training(self) -> list[Row]:
        return [row for row in self.rows if "loss" in row]

    @property
    def last_training(self) -> Row:
        return next((row for row in reversed(self.rows) if "loss" in row), {"step": 0})

    @property
    def last_validation(self) -> Row:
        """Without `val_` in its names. That of step 0 is of the model given as init, and does not count."""
        row = next((row for row in reversed(self.rows) if _is_validation(row) and row["step"]), {})
        return {name.removeprefix("val_"): value for name, value in row.items() if value is not None}

    @property
    def last_step(self) -> int | None:
        """The one that the run is to end at."""
        if not (steps := self.settings.get("steps")):
            return None
        return steps + (self.settings["phase2.steps"] if self.steps_before_phase_2 else 0)

    def is_in_phase_2(self, step: float) -> bool:
        return self.steps_before_phase_2 is not None and step > self.steps_before_phase_2

    @property
    def phases(self) -> list[list[Row]]:
        """The rows of each phase that has some from training."""
        both = [[row for row in self.rows if self.is_in_phase_2(row["step"]) == second] for second in (False, True)]
        return [rows for rows in both if any("loss" in row for row in rows)]

    def against(self, axis: str, points: Points) -> Points:
        """With tokens or gpu_hours in place of steps. Only training rows have those, so the rest are interpolated."""
        if axis == "step":
            return points
        known = series(self.training, axis)
        if not (known and points):
            return []
        if self.training[0].get(axis) is not None and not self.settings.get("resume_from"):
            known.insert(0, (0, 0))
        steps, amounts = np.transpose(known)
        places = np.interp([step for step, _ in points], steps, amounts, left=np.nan, right=np.nan)
        return [(float(x), value) for x, (_, value) in zip(places, points, strict=True) if not np.isnan(x)]
