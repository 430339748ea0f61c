"""Where rank 0's metrics go: metrics.jsonl, W&B, TensorBoard and the progress bar."""

import logging
import math
import time
from contextlib import ExitStack

from bertforge.files.progress import progress_bar
from bertforge.train.distributed.signals import Stopped
from bertforge.train.monitor.costs import spent_and_left
from bertforge.train.monitor.event_files import EventFiles
from bertforge.train.monitor.metrics import JsonLines, Row
from bertforge.train.monitor.speed import tracing
from bertforge.train.monitor.wandb_run import BackgroundRun
from bertforge.train.monitor.wandb_settings import wandb_mode
from bertforge.train.objectives.objective import Validation
from bertforge.train.settings import TrainSettings

log = logging.getLogger(__name__)

# Without the bar's own time left, which takes the steps of phase 2 to be as quick as those of phase 1.
_BAR_FORMAT = "{percentage:3.0f}%|{bar:10}| {n_fmt}/{total_fmt} [{elapsed}{postfix}, {rate_fmt}]"


def progress_note(metrics: Row) -> str:
    """What matters most comes first, as a narrow terminal cuts the line short."""
    rates = "{tokens_per_second:,.0f} tokens/s, {clock_tokens_per_second:,.0f} on the clock".format(**metrics)
    cost = spent_and_left(metrics.get("gpu_hours"), metrics.get("hours_left"))
    return ", ".join([f"loss {metrics['loss']:.3f}", *cost, rates])


class Tracker:
    def __init__(self, metrics: JsonLines, events: JsonLines, step: int, last_step: int, profile_steps: int) -> None:
        self._metrics, self._events, self._folder = metrics, events, metrics.path.parent
        # Steps after the checkpoint will be taken again, and with none, so will the validation at step 0.
        rows = metrics.read()
        self._lost_steps = max([step, *(row["step"] for row in rows)]) - step
        kept = [row for row in rows if step > 0 and row["step"] <= step]
        metrics.replace(kept)
        self.probed_steps = {row["step"] for row in kept if "probe_score" in row}  # by earlier starts
        self._wandb: BackgroundRun | None = None
        self._event_files: EventFiles | None = None
        self._bar = progress_bar(total=last_step, initial=step, unit="step", smoothing=0.1, bar_format=_BAR_FORMAT)
        self._open = ExitStack()
        self._profiler = self._open.enter_context(tracing(profile_steps, self._folder / "trace.json"))

    def connect(self, settings: TrainSettings, run_id: str, config: Row) -> None:
        rows = self._metrics.read()
        if settings.tensorboard:
            self._event_files = EventFiles(self._folder / "tensorboard", rows)
            self._open.callback(self._event_files.close)
        if wandb_mode(settings.wandb) != "disabled":
            self._wandb = BackgroundRun(settings.wandb, self._folder, run_id, config, rows)

    def count_step(self) -> None:
        self._bar.update()
        if self._profiler:
            self._profiler.step()

    def _record(self, row: Row) -> None:
        row = {name: value if value is not None and math.isfinite(value) else None for name, value in row.items()}
        self._metrics.append(row)
        if self._event_files:
            self._event_files.log(row)
        if self._wandb:
            self._wandb.log(row)

    def record_training(self, step: int, metrics: Row) -> None:
        self._record({"step": step, **metrics})
        self._bar.set_postfix_str(progress_note(metrics), False)

    def record_validation(self, step: int, validation: Validation) -> None:
        self._record({"step": step, **{f"val_{name}": value for name, value in validation.metrics.items()}})
        log.info("step %d: validation %s", step, validation.summary)

    def record_probe(self, step: int, scores: Row) -> None:
        self._record({"step": step, **{f"probe_{name}": value for name, value in scores.items()}})

    def record_event(self, event: str, step: int, seconds: float, **more: int) -> None:
        """Time that went to something other than steps."""
        self._events.append({"event": event, "step": step, "seconds": round(seconds, 3), "time": time.time(), **more})

    def record_start(self, step: int, started: float) -> None:
        self.record_event("start", step, time.time() - started, lost_steps=self._lost_steps)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._open.close()
        self._bar.close()
        if self._wandb:
            model = None if failure else self._folder / "model"
            self._wandb.finish(failed=failure not in (None, Stopped), model=model)
