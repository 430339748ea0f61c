"""Judging a run by its loss and gradients. Every rank sees the same figures, and so reaches the same verdict."""

import logging
import math
from dataclasses import dataclass, field

from bertforge.files.errors import UserError
from bertforge.train.distributed.shared_scales import Fp8Losses
from bertforge.train.monitor.fp8_health import note_fp8_losses
from bertforge.train.objectives.objective import Metrics
from bertforge.train.settings import HealthSettings

log = logging.getLogger(__name__)

_SMOOTHING, _STEPS_TO_SMOOTH = 0.9, 20
_FP16_SETTLING_STEPS = 16  # its loss scale starts at 2**16, and halves with each skipped step
NEAR_UNIGRAM, _STEPS_AT_UNIGRAM = 0.25, 200
_SLOW_SMOOTHING, _SLOWEST_SMOOTHING = 0.99, 0.999
# Detection gains. That of a healthy Tiny model dips to about 0.005, and that of a collapsed one is 0 or less.
NEAR_BASELINE, HAS_LEARNT = 0.002, 0.02
_STEPS_AT_BASELINE = 500
_REMEDY = (
    "The checkpoints from before the trouble are kept. "
    "Branch from one with resume_from=CHECKPOINT, a new out and a lower optimizer.lr."
)


def detection_gain(loss: float | None, baseline: float | None) -> float | None:
    """By what share the detection loss is below its baseline. Both move with the share of tokens that are replaced."""
    if loss is None or not baseline or not math.isfinite(loss / baseline):
        return None
    return 1 - loss / baseline


def relation_limit(usual: float, margin: float) -> float:
    """Forgetting everything may not even double the loss. A copy of the teacher starts near 0, and may move away."""
    return max(1.5 * usual, usual + margin, 2 * margin)


def _blend(average: float, value: float, smoothing: float) -> float:
    return smoothing * average + (1 - smoothing) * value


@dataclass
class Health:
    """Saved in checkpoints, so that a resumed run is judged as an unbroken one is. Older ones lack some fields."""

    skipped_in_a_row: int = 0
    losses_seen: int = 0
    smoothed_loss: float | None = None
    best_loss: float | None = None
    steps_far_above: int = 0
    steps_at_unigram: int = 0
    smoothed_gain: float = 0.0
    lasting_gain: float = 0.0  # a slow average, over the steps with a generator that is hard to catch
    best_gain: float = 0.0  # the highest that it has been
    steps_collapsed: int = 0
    steps_at_baseline: int = 0
    relation_losses_seen: int = 0
    usual_relation_loss: float = 0.0
    steps_far_from_teacher: int = 0
    usual_fp8_losses: list[float] = field(default_factory=list)

    @property
    def is_suspect(self) -> bool:
        """While it is, saving could push the last good checkpoint out."""
        is_diverging = self.steps_far_above > 0 or self.steps_far_from_teacher > 0
        return is_diverging or self.skipped_in_a_row > 1 or self.steps_collapsed > 1

    def note_update(self, step: int, skipped: bool, fp16: bool, settings: HealthSettings) -> None:
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if self.skipped_in_a_row >= settings.max_skips + (_FP16_SETTLING_STEPS if fp16 else 0):
            cause = f"the gradient was not finite for {self.skipped_in_a_row} steps in a row (health.max_skips)"
            raise UserError(f"step {step}: {cause}. {_REMEDY}")
        if skipped and not fp16:
            log.warning("step %d was skipped: its gradient is not finite", step)

    def note_fp8(self, step: int, losses: Fp8Losses) -> None:
        self.usual_fp8_losses = note_fp8_losses(step, losses, self.usual_fp8_losses)

    def note_metrics(
        self,
        step: int,
        metrics: Metrics,
        unigram_loss: float | None,
        settings: HealthSettings,
        rows_are_short: bool = False,
    ) -> None:
        """`unigram_loss` is None if the step had no masked token, or the objective has no masked-LM loss."""
        if unigram_loss is not None:
            model = "generator" if "rtd_loss" in metrics else "model"
            self.note_loss(step, metrics["mlm_loss"] or 0.0, unigram_loss, settings, model)
            if (gain := detection_gain(metrics.get("rtd_loss"), metrics.get("rtd_baseline"))) is not None:
                self._note_detection(step, gain, unigram_loss, settings)
        if not rows_are_short and (relation_loss := metrics.get("relation_loss")) is not None:  # it grows with them
            self._note_relations(step, relation_loss, settings)

    def note_loss(
        self, step: int, loss: float, unigram_loss: float, settings: HealthSettings, model: str = "model"
    ) -> None:
        name = "masked-LM loss" if model == "model" else f"{model}'s masked-LM loss"
        if not math.isfinite(loss):
            return
        smoothed = loss if self.smoothed_loss is None else _blend(self.smoothed_loss, loss, _SMOOTHING)
        self.losses_seen += 1
        best = max(loss, unigram_loss) if self.best_loss is None else self.best_loss
        if self.losses_seen > _STEPS_TO_SMOOTH:  # or one easy first batch would set it
            best = min(best, smoothed)
        self.smoothed_loss, self.best_loss = smoothed, best
        self.steps_far_above = self.steps_far_above + 1 if loss > best + settings.loss_margin else 0
        if self.steps_far_above >= settings.patience:
            raise UserError(
                f"step {step}: the {name} is {loss:.2f}, and has stayed far above its best of {best:.2f} for "
                f"{self.steps_far_above} steps (health.loss_margin, health.patience). {_REMEDY}"
            )
        self.steps_at_unigram = self.steps_at_unigram + 1 if abs(smoothed - unigram_loss) < NEAR_UNIGRAM else 0
        if self.steps_at_unigram and self.steps_at_unigram % _STEPS_AT_UNIGRAM == 0:
            log.warning(
                "step %d: for %d steps the %s has stayed at the corpus's unigram loss (%.2f), so the %s "
                "is not yet using context. See docs/guides/monitoring.md",
                *(step, self.steps_at_unigram, name, unigram_loss, model),
            )

    def _note_detection(self, step: int, gain: float, unigram_loss: float, settings: HealthSettings) -> None:
        # A new generator's samples are rare words, which are caught without reading. A healthy run loses that gain.
        if self.smoothed_loss is not None and self.smoothed_loss <= unigram_loss - NEAR_UNIGRAM:
            self.lasting_gain = _blend(self.lasting_gain, gain, _SLOW_SMOOTHING)
            self.best_gain = max(self.best_gain, self.lasting_gain)
        # Step by step: the baseline is the batch's own, so a constant answer never beats it, however small the batch.
        has_collapsed = self.best_gain >= HAS_LEARNT and gain < NEAR_BASELINE
        self.steps_collapsed = self.steps_collapsed + 1 if has_collapsed else 0
        if self.steps_collapsed >= settings.patience:
            raise UserError(
                f"step {step}: the discriminator has collapsed. Its detection loss was {self.best_gain:.1%} below that "
                f"of a model that ignores the text, and for {self.steps_collapsed} steps has been no better "
                f"(health.patience). {_REMEDY}"
            )
        self.smoothed_gain = _blend(self.smoothed_gain, gain, _SMOOTHING)
        self.steps_at_baseline = self.steps_at_baseline + 1 if self.smoothed_gain < NEAR_BASELINE else 0
        if self.steps_at_baseline and self.steps_at_baseline % _STEPS_AT_BASELINE == 0:
            log.warning(
                "step %d: for %d steps the detection loss has been no better than that of a model that ignores the "
                "text. If the warm-up is over, try a lower optimizer.lr or a smaller objective.generator_hidden. "
                "See docs/guides/monitoring.md",
                *(step, self.steps_at_baseline),
            )

    def _note_relations(self, step: int, loss: float, settings: HealthSettings) -> None:
        """Against a level that follows it down, and far more slowly up: a masked-LM loss may pull it that way."""
        if not math.isfinite(loss):
            return
        usual = self.usual_relation_loss
        limit = relation_limit(usual, settings.relation_margin)
        if self.steps_far_from_teacher:  # one easy batch is no recovery
            limit = (usual + limit) / 2
        if self.relation_losses_seen < _STEPS_TO_SMOOTH or loss <= limit:
            self.steps_far_from_teacher = 0
            self.relation_losses_seen += 1
            if self.relation_losses_seen <= _STEPS_TO_SMOOTH:
                smoothing = 1 - 1 / self.relation_losses_seen  # a plain mean
            else:
                smoothing = _SLOW_SMOOTHING if loss < usual else _SLOWEST_SMOOTHING
            self.usual_relation_loss = _blend(usual, loss, smoothing)
            return
        self.steps_far_from_teacher += 1
        if self.steps_far_from_teacher >= settings.patience:
            raise UserError(
                f"step {step}: the relation loss is {loss:.2f}, and has stayed far above its earlier {usual:.2f} for "
                f"{self.steps_far_from_teacher} steps (health.relation_margin, health.patience). {_REMEDY}"
            )
