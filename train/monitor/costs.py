"""What a run has cost and how long it has left, in words."""

from collections import defaultdict

from bertforge.train.monitor.history import History

_TIME_COLUMNS = {"steps": "Steps", "data": "Waiting for data", "validation": "Validation", "save": "Saves"}
_TIME_COLUMNS |= {"probe": "Probes", "start": "Start-up", "again": "Steps done again"}


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def gpu_hours_text(gpu_hours: float) -> str:
    if gpu_hours < 1:
        return f"{gpu_hours:.4f}" if gpu_hours < 0.1 else f"{gpu_hours:.2f}"
    return f"{gpu_hours:,.1f}"


def spent_and_left(gpu_hours: float | None, hours_left: float | None) -> list[str]:
    """A phrase for each of the two that is known."""
    spent = [] if gpu_hours is None else [f"{gpu_hours_text(gpu_hours)} GPU-hours"]
    return [*spent, f"{duration(3600 * hours_left)} left"] if hours_left else spent


def hours_left(run: History) -> float | None:
    """As of its last row. If that does not say, the latest pace tells, unless the longer rows are still to come."""
    last = run.last_training
    if last.get("hours_left") is not None:
        return last["hours_left"]
    rows = run.phases[-1] if run.phases else []
    paced = [row for row in rows if row.get("tokens") and row.get("tokens_per_second")]
    is_last_phase = run.steps_before_phase_2 is None or run.is_in_phase_2(last["step"])
    if len(paced) < 2 or not (run.last_step and is_last_phase):
        return None
    before, latest = paced[-2:]
    tokens_a_step = (latest["tokens"] - before["tokens"]) / (latest["step"] - before["step"])
    speed = latest.get("clock_tokens_per_second") or latest["tokens_per_second"]
    return (run.last_step - last["step"]) * tokens_a_step / speed / 3600


def time_spent(run: History, with_probes: bool) -> dict[str, str]:
    """The cells of a table's row, by their titles."""
    steps = [row for row in run.rows if row.get("tokens") and row.get("tokens_per_second")]
    starts = [event for event in run.events if event["event"] == "start"]
    spent: dict[str, float] = defaultdict(float)
    for event in run.events:
        spent[event["event"]] += event["seconds"]
    if steps:
        # A branch starts with tokens that another run spent its time on.
        first_step = run.events[0]["step"] if run.events else 0
        tokens_before = steps[0]["tokens"] * first_step / steps[0]["step"]
        for row in steps:
            seconds, tokens_before = (row["tokens"] - tokens_before) / row["tokens_per_second"], row["tokens"]
            spent["steps"] += seconds * (1 - row["data_wait"])
            spent["data"] += seconds * row["data_wait"]
        lost_steps = sum(event["lost_steps"] for event in starts)
        spent["again"] = spent["steps"] * lost_steps / max(steps[-1]["step"] - first_step, 1)
    total = sum(spent[key] for key in _TIME_COLUMNS)
    cells = {title: f"{duration(spent[key])} ({spent[key] / (total or 1):.0%})" for key, title in _TIME_COLUMNS.items()}
    if not with_probes:
        del cells["Probes"]
    return {"In all": duration(total)} | cells | {"Restarts": str(max(len(starts) - 1, 0))}
