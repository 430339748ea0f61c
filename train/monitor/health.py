"""Judging a run by its loss and gradients. Every rank sees the same figures, and so reaches the same verdict."""

import logging
import math
from dataclasses import dataclass

from bertforge.files.errors import UserError
from bertforge.train.objectives.objective import Metrics
from bertforge.train.settings import HealthSettings

log = logging.getLogger(__name__)

_SMOOTHING, _STEPS_TO_SMOOTH = 0.9, 20
_FP16_SETTLING_STEPS = 16  # its loss scale starts at 2**16, and halves with each skipped step
NEAR_UNIGRAM, _STEPS_AT_UNIGRAM = 0.25, 200
_REMEDY = (
    "The checkpoints from before the trouble are kept. "
    "Branch from one with resume_from=CHECKPOINT, a new out and a lower optimizer.lr."
)


@dataclass
class Health:
    """Saved in checkpoints, so that a resumed run is judged as an unbroken one is."""

    skipped_in_a_row: int = 0
    losses_seen: int = 0
    smoothed_loss: float | None = None
    best_loss: float | None = None
    steps_far_above: int = 0
    steps_at_unigram: int = 0

    @property
    def is_suspect(self) -> bool:
        """While it is, saving could push the last good checkpoint out."""
        return self.skipped_in_a_row > 1 or self.steps_far_above > 0

    def note_update(self, step: int, skipped: bool, fp16: bool, settings: HealthSettings) -> None:
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if self.skipped_in_a_row >= settings.max_skips + (_FP16_SETTLING_STEPS if fp16 else 0):
            cause = f"the gradient was not finite for {self.skipped_in_a_row} steps in a row (health.max_skips)"
            raise UserError(f"step {step}: {cause}. {_REMEDY}")
        if skipped and not fp16:
            log.warning("step %d was skipped: its gradient is not finite", step)

    def note_metrics(self, step: int, metrics: Metrics, unigram_loss: float | None, settings: HealthSettings) -> None:
        """`unigram_loss` is None if the step had no masked token."""
        if unigram_loss is not None:
            self.note_loss(step, metrics["mlm_loss"] or 0.0, unigram_loss, settings)

    def note_loss(self, step: int, loss: float, unigram_loss: float, settings: HealthSettings) -> None:
        if not math.isfinite(loss):
            return
        smoothed = loss if self.smoothed_loss is None else _SMOOTHING * self.smoothed_loss + (1 - _SMOOTHING) * loss
        self.losses_seen += 1
        best = max(loss, unigram_loss) if self.best_loss is None else self.best_loss
        if self.losses_seen > _STEPS_TO_SMOOTH:  # or one easy first batch would set it
            best = min(best, smoothed)
        self.smoothed_loss, self.best_loss = smoothed, best
        self.steps_far_above = self.steps_far_above + 1 if loss > best + settings.loss_margin else 0
        if self.steps_far_above >= settings.patience:
            raise UserError(
                f"step {step}: the masked-LM loss is {loss:.2f}, and has stayed far above its best of {best:.2f} for "
                f"{self.steps_far_above} steps (health.loss_margin, health.patience). {_REMEDY}"
            )
        self.steps_at_unigram = self.steps_at_unigram + 1 if abs(smoothed - unigram_loss) < NEAR_UNIGRAM else 0
        if self.steps_at_unigram and self.steps_at_unigram % _STEPS_AT_UNIGRAM == 0:
            log.warning(
                "step %d: for %d steps the masked-LM loss has stayed at the corpus's unigram loss (%.2f), so the model "
                "is not yet using context. See docs/guides/monitoring.md",
                *(step, self.steps_at_unigram, unigram_loss),
            )
