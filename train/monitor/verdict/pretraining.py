"""The verdict on a pretraining run that has not diverged, for each objective. The main finding comes first."""

from bertforge.train.monitor.health import NEAR_BASELINE, NEAR_UNIGRAM
from bertforge.train.monitor.history import History, detection_gains, series
from bertforge.train.monitor.verdict.findings import (
    Finding,
    get_further,
    latest_level,
    smoothed,
    start_again,
    train_longer,
    wait_for_warmup,
)

_BAG_OF_WORDS = 1.0  # how far below the unigram loss a model gets without word order
_CLEAR_GAIN = 0.03  # a Tiny model gets 0.02 while its generator still knows only word frequencies
_CLOSE_TO_TEACHER, _HAS_FALLEN = 0.1, 0.9
_OVERFITTED = 0.1


def _masked_lm_level(run: History) -> tuple[float, str]:
    """(how far the loss is below the unigram loss, the same in words)"""
    rows, unigram = run.phases[-1], run.last_training["unigram_loss"]
    training = series(rows, "mlm_loss") or series(run.rows, "mlm_loss")
    kind, loss = latest_level(training, series(rows, "val_mlm_loss"))
    whose = "generator's " if run.objective == "rtd" else ""
    stands = f"The {whose}{kind} masked-LM loss is {loss:.2f}, and word frequencies alone give {unigram:.2f}."
    return unigram - loss, stands


def _masked_lm(run: History) -> Finding:
    below_unigram, stands = _masked_lm_level(run)
    if below_unigram >= _BAG_OF_WORDS:
        return Finding("good", f"Learning from context. {stands}")
    wait = wait_for_warmup(run)
    if below_unigram >= NEAR_UNIGRAM:
        return Finding("warning", f"On the plateau where word order is ignored. {stands} {wait or get_further(run)}")
    state = f"Not using context{'' if run.is_finished else ' yet'}. {stands}"
    if wait:
        return Finding("warning", f"{state} {wait}")
    suspects = (
        "that init suits this text, and optimizer.lr" if run.settings.get("init") else "optimizer.lr and the data"
    )
    return Finding("bad", f"{state} Check {suspects}. If they are sound, {get_further(run).lower()}")


def _detection(run: History) -> Finding:
    rows, wait = run.phases[-1], wait_for_warmup(run)
    if not (training := detection_gains(rows) or detection_gains(run.rows)):
        return Finding("bad", "Nothing to detect: the generator replaces no tokens, or all. Check the mask rate.")
    kind, gain = latest_level(training, detection_gains(rows, "val_"))
    side = "below" if gain > 0 else "above"
    stands = f"The {kind} detection loss is {abs(gain):.1%} {side} that of a model that ignores the text."
    below_unigram, generator_stands = _masked_lm_level(run)
    if below_unigram < NEAR_UNIGRAM:
        state = f"The generator is not using context{'' if run.is_finished else ' yet'}, so detection says little."
        advice = wait or f"Check optimizer.lr and the data. If they are sound, {train_longer(run).lower()}."
        return Finding("warning" if wait else "bad", f"{state} {generator_stands} {stands} {advice}")
    stands = f"{stands} {generator_stands}"
    if gain >= _CLEAR_GAIN:
        return Finding("good", f"Learning to detect replaced tokens. {stands}")
    if gain >= NEAR_BASELINE:
        return Finding("warning", f"Barely detecting replaced tokens. {stands} {wait or get_further(run)}")
    state = f"Not detecting replaced tokens{'' if run.is_finished else ' yet'}. {stands}"
    if wait:
        return Finding("warning", f"{state} {wait}")
    suspects = "optimizer.lr, and that the generator is smaller than the model"
    return Finding("bad", f"{state} Check {suspects}. If they are sound, {get_further(run).lower()}")


def _distillation(run: History) -> Finding:
    """The relation loss has no baseline. It depends on the rows' length, and so is compared within a phase."""
    has_fallen, courses = False, []
    for points in filter(None, (series(rows, "relation_loss") for rows in run.phases)):
        first, levels = points[0][1], smoothed(points)  # it falls fastest at first, which smoothing would hide
        is_second = run.is_in_phase_2(points[0][0])
        course = f"{'in phase 2 ' if is_second else ''}from {first:.3g} to {levels[-1]:.3g}"
        reached = levels[-1]
        if run.settings.get("short_rows.first") and not is_second and levels.min() < reached:
            reached = levels.min()
            course = f"from {first:.3g} to {reached:.3g} and, as the rows grew, to {levels[-1]:.3g}"
        has_fallen |= reached < _HAS_FALLEN * first
        courses.append(course)
    course = f"The relation loss went {', and '.join(courses)}."
    if has_fallen:
        return Finding("good", f"Learning from the teacher. {course}")
    began_trained = run.settings.get("init") or run.settings.get("resume_from")
    if began_trained and levels[-1] < _CLOSE_TO_TEACHER:
        return Finding("good", f"Close to the teacher. {course}")
    state, wait = f"Getting no closer to the teacher. {course}", wait_for_warmup(run)
    if wait or began_trained:
        return Finding("warning", f"{state} {wait or 'It may have begun as close as it can get.'}")
    return Finding("bad", f"{state} Check optimizer.lr, and that the teacher suits this text.")


def by_objective(run: History) -> list[Finding]:
    if run.objective == "rtd":
        return [_detection(run)]
    if run.objective == "distill":
        return [_distillation(run), *([_masked_lm(run)] if series(run.rows, "mlm_loss") else [])]
    return [_masked_lm(run)]


def on_validation(run: History) -> Finding | None:
    """In the latest phase that has any, as each validates on rows of its own length.

    The detection loss is left out: it rises in a healthy run, as the generator improves.
    """
    metric = "val_loss" if run.objective == "distill" else "val_mlm_loss"
    validation = next((points for rows in run.phases[::-1] if (points := series(rows, metric))), None)
    if not validation:
        return None
    (step, best), latest = min(validation, key=lambda point: point[1]), validation[-1][1]
    if latest <= best + _OVERFITTED:
        return None
    name = "generator's validation loss" if run.objective == "rtd" else "validation loss"
    if step == 0:
        advice = wait_for_warmup(run) or start_again(run, 0)
        return Finding("warning", f"Worse than init: the {name} went from {best:.2f} to {latest:.2f}. {advice}")
    can_export = step in run.checkpoints and run.objective != "rtd"  # the generator's best is not the model's
    advice = " That step's checkpoint can be exported." if can_export else ""
    return Finding("warning", f"The {name} was lower at step {step:,}: {best:.2f}.{advice}")
