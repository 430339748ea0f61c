"""The learning rate over one phase: it rises linearly, may hold, and decays to zero."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    lr: float  # the peak
    warmup: float  # a share of the steps
    decay_power: float
    decay_share: float  # at 1 the decay counts from the phase's start, as in Google's and NVIDIA's code

    def lr_at(self, step: int, steps: int) -> float:
        """`step` counts from 1 to `steps`."""
        warmup_steps = math.ceil(round(self.warmup * steps, 6))
        if step <= warmup_steps:
            return self.lr * step / warmup_steps
        share_left = 1 - (step - 1) / steps
        return self.lr * min(1, share_left / self.decay_share) ** self.decay_power
