"""How `recipe=fast` follows the model's width. docs/guides/pretraining.md says what is measured, and what is not."""

import math
from typing import Any

from bertforge.train.settings import PretrainSettings

TUNED_WIDTH = 256  # the recipe's own numbers hold up to here
_MOST_DOUBLINGS = 8  # from 32 rows to 8,192, the largest batch of the published runs at such rates
_END_RATE_FROM_WIDTH = {1024: 0.25, 768: 0.15}  # published for Large and Base


def lr_at_width(lr: float, width: int) -> float:
    """A wider layer sums more inputs, each of which an update moves by about `lr`."""
    return float(f"{lr * min(1, TUNED_WIDTH / width):.6g}")


def values_at_width(settings: PretrainSettings, width: int) -> dict[str, Any]:
    """The new values of the keys in `by_size`."""
    if width <= TUNED_WIDTH:
        return {}
    batch_size = settings.batch_size
    if "batch_size" in settings.by_size:  # it goes with the cube of the width, in powers of two
        batch_size *= 2 ** min(round(3 * math.log2(width / TUNED_WIDTH)), _MOST_DOUBLINGS)
    end_rates = (rate for least, rate in _END_RATE_FROM_WIDTH.items() if width >= least)
    values = {
        "optimizer.lr": lr_at_width(settings.optimizer.lr, width),
        "batch_size": batch_size,
        "phase2.batch_size": max(1, batch_size // 4),
        "mask_rate_end": next(end_rates, settings.mask_rate_end),
    }
    return {key: value for key, value in values.items() if key in settings.by_size}
