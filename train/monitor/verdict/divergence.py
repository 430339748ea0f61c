"""Signs that training has gone wrong: a loss that is not finite or has blown up, or a collapsed discriminator."""

from collections.abc import Callable

from bertforge.train.monitor.health import HAS_LEARNT, NEAR_BASELINE, NEAR_UNIGRAM, relation_limit
from bertforge.train.monitor.history import History, Points, detection_gains, series
from bertforge.train.monitor.verdict.findings import Finding, recent, smoothed, start_again
from bertforge.train.settings import HealthSettings

_DIVERGED = 1.0
_STEPS_TO_LEARN = 100


def _name_of_loss(run: History, metric: str) -> str:
    if metric == "relation_loss":
        return "relation loss"
    return "generator's masked-LM loss" if run.objective == "rtd" else "masked-LM loss"


def not_finite(run: History) -> Finding | None:
    last, validation = run.last_training, run.last_validation
    has_recovered = validation.get("step", 0) >= last["step"] and {"mlm_loss", "relation_loss"} & set(validation)
    if not run.training or last["loss"] is not None or has_recovered:
        return None
    last_finite = max((step for step, _ in series(run.rows, "loss")), default=0)
    return Finding("bad", f"Diverged: the loss is not finite. {start_again(run, last_finite + 1)}")


def _steady_curves(run: History, metric: str) -> list[Points]:
    """One for each phase, as rows of another length have another loss. Validation's rows never get harder."""
    settings = run.settings
    masks_more = (settings.get("mask_rate_end") or 0) > (settings.get("mask_rate") or 0)
    gets_harder = masks_more if metric == "mlm_loss" else settings.get("short_rows.first")
    curves = []
    for rows in run.phases:
        is_steady = not gets_harder or run.is_in_phase_2(rows[0]["step"])
        curves.append(series(rows, metric if is_steady else f"val_{metric}"))
    return [points for points in curves if points]


def _end_of(points: Points) -> float:
    return max(smoothed(points)[-1], min(recent(points)))


def _blown_up(run: History, metric: str, limit_above: Callable[[float], float]) -> Finding | None:
    curves = _steady_curves(run, metric)
    for points in curves:
        lowest, end = smoothed(points).min(), _end_of(points)
        limit = limit_above(lowest)
        if min(end, _end_of(curves[-1])) > limit:  # a later phase may have mended it
            last_sound = max(step for step, loss in points if loss <= (lowest + limit) / 2)
            rose = f"the {_name_of_loss(run, metric)} rose from {lowest:.2f} to {end:.2f}"
            return Finding("bad", f"Diverged: {rose}. {start_again(run, last_sound + 1)}")
    return None


def _collapsed(run: History) -> Finding | None:
    """As in the health checks, what is gained against a generator that is easy to catch does not count."""
    gains = detection_gains(run.rows)
    if not gains or max(recent(gains)) >= NEAR_BASELINE:
        return None
    losses = series(run.rows, "mlm_loss")
    hard_steps = {step for step, loss in losses if loss <= run.last_training["unigram_loss"] - NEAR_UNIGRAM}
    earned = [(step, gain) for step, gain in gains if step in hard_steps]
    good_steps = [step for step, gain in earned if gain >= HAS_LEARNT]
    if not good_steps or good_steps[-1] - good_steps[0] < _STEPS_TO_LEARN or smoothed(earned).max() < HAS_LEARNT:
        return None
    lost = f"the detection loss was {smoothed(earned).max():.1%} below its baseline, and is now no better than it"
    return Finding("bad", f"Collapsed: {lost}. {start_again(run, good_steps[-1] + 1)}")


def diverged(run: History) -> Finding | None:
    margin = run.settings.get("health.relation_margin", HealthSettings.relation_margin)
    return (
        _blown_up(run, "mlm_loss", lambda lowest: lowest + _DIVERGED)
        or _blown_up(run, "relation_loss", lambda lowest: relation_limit(lowest, margin))
        or _collapsed(run)
    )
