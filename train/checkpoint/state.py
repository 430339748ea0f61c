"""Where a run stands: all that a checkpoint holds besides tensors."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from bertforge.train.monitor.health import Health
from bertforge.train.objectives.objective import Validation


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    longest_trained: int = 0
    data: str | None = None  # the fingerprint of the shards last trained on
    place: int = 0  # how many rows of them have been taken
    health: Health = field(default_factory=Health)
    validation: dict[str, float | None] | None = None  # the latest
    best_step: int | None = None
    best_loss: float | None = None  # for a task, minus its main score
    init_loss: float | None = None  # of the model given as init, on the last phase's validation rows

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        values = {one.name: state[one.name] for one in dataclasses.fields(cls)}
        return dataclasses.replace(cls(**values), health=Health(**state["health"]))

    def note_validation(self, validation: Validation) -> bool:
        """Whether it is the best so far."""
        self.validation, badness = validation.metrics, validation.badness
        if badness is None or not badness < (math.inf if self.best_loss is None else self.best_loss):
            return False
        self.best_step, self.best_loss = self.step, badness
        return True
