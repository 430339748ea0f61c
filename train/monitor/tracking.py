"""Where rank 0's metrics go: metrics.jsonl, W&B and the progress bar."""

import dataclasses
import logging
import math
import time
from contextlib import ExitStack
from typing import Any

from bertforge.files.progress import progress_bar
from bertforge.train.distributed.signals import Stopped
from bertforge.train.monitor.speed import tracing
from bertforge.train.monitor.wandb_run import BackgroundRun, wandb_mode
from bertforge.train.objectives.objective import Validation
from bertforge.train.plan import Plan
from bertforge.train.run_folder import RunFolder

log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, plan: Plan, folder: RunFolder, step: int, resolved: dict[str, Any], started: float) -> None:
        """`resolved` holds the values that the run chose for itself, such as its precision."""
        self._folder, self._started = folder, started
        self._lost_steps = max([step, *(row["step"] for row in folder.read_metrics())]) - step
        run_id = folder.start(plan, step)
        config = dataclasses.asdict(plan.settings) | {"resolved": resolved}
        self._wandb = None
        if wandb_mode(plan.settings.wandb) != "disabled":
            self._wandb = BackgroundRun(plan.settings.wandb, folder.path, run_id, config, folder.read_metrics())
        self._bar = progress_bar(total=plan.last_step, initial=step, unit="step", smoothing=0.1)
        self._open = ExitStack()
        self._profiler = self._open.enter_context(tracing(plan.settings.profile_steps, folder.path / "trace.json"))

    def count_step(self) -> None:
        self._bar.update()
        if self._profiler:
            self._profiler.step()

    def _record(self, row: dict[str, Any]) -> None:
        row = {name: value if value is not None and math.isfinite(value) else None for name, value in row.items()}
        self._folder.append_metrics(row)
        if self._wandb:
            self._wandb.log(row)

    def record_training(self, step: int, metrics: dict[str, Any]) -> None:
        self._record({"step": step, **metrics})
        rates = "{tokens_per_second:,.0f} tokens/s, {clock_tokens_per_second:,.0f} on the clock".format(**metrics)
        self._bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {rates}", False)

    def record_validation(self, step: int, validation: Validation) -> None:
        self._record({"step": step, **{f"val_{name}": value for name, value in validation.metrics.items()}})
        log.info("step %d: validation %s", step, validation.summary)

    def record_event(self, event: str, step: int, seconds: float, **more: int) -> None:
        """Time that went to something other than steps."""
        self._folder.append_event(
            {"event": event, "step": step, "seconds": round(seconds, 3), "time": time.time(), **more}
        )

    def record_start(self, step: int) -> None:
        self.record_event("start", step, time.time() - self._started, lost_steps=self._lost_steps)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._open.close()
        self._bar.close()
        if self._wandb:
            self._wandb.finish(failed=failure not in (None, Stopped), hurried=failure is not None)
