"""Saving a running job: gathering its state to rank 0, and deciding what to keep."""

import dataclasses
import logging
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from bertforge.files.errors import UserError
from bertforge.files.outputs import PARTIAL
from bertforge.model.published import count_parameters
from bertforge.train import checkpoints
from bertforge.train.engine import MOMENTS, WEIGHTS
from bertforge.train.learner import Learner
from bertforge.train.plan import Plan
from bertforge.train.progress import Progress
from bertforge.train.ranks import Ranks

log = logging.getLogger(__name__)


def disk_needed(plan: Plan) -> int:
    """At the most: the latest checkpoints and one being written, the best, the earlier phase's last, and the export."""
    kept = plan.settings.checkpoint.keep + 1 + plan.settings.checkpoint.best + len(plan.phases) - 1
    return 4 * count_parameters(plan.config) * (3 * kept + 1)


class Saver:
    def __init__(
        self, plan: Plan, learner: Learner, ranks: Ranks, folder: Path, still_ours: Callable[[], None]
    ) -> None:
        self._plan, self._learner, self._ranks, self._folder = plan, learner, ranks, folder
        self._still_ours = still_ours
        self._last_save = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._last_save > 60 * (self._plan.settings.checkpoint.minutes or math.inf)

    def _write(self, target: Path, progress: Progress) -> None:
        plan, engine = self._plan, self._learner.engine
        weights, moments = (
            self._learner.frozen | engine.gather(WEIGHTS),
            {name: engine.gather(name) for name in MOMENTS},
        )
        if not self._ranks.is_first:
            return
        self._still_ours()
        state = dataclasses.asdict(progress) | engine.counters() | {"job": plan.identity(), "last_step": plan.last_step}
        try:
            checkpoints.write_checkpoint(target, plan.config, plan.tokenizer, weights, moments, state)
        except OSError as error:
            raise UserError(
                f"cannot save step {progress.step} in {self._folder}: {error.strerror or error}. Earlier checkpoints "
                "are intact. Free some disk space or lower checkpoint.keep, and run the same command again."
            ) from None

    def try_out(self, progress: Progress) -> None:
        """A real save that is thrown away, so that a run which cannot save stops before it costs anything."""
        trial = self._folder / f".step-trial{PARTIAL}"
        if self._ranks.is_first:
            checkpoints.remove_leftovers(self._folder)
        self._write(trial, progress)
        if self._ranks.is_first:
            checkpoints.remove_leftovers(self._folder)
            held = sum(path.stat().st_size for path in self._folder.glob("step-*/*"))
            needed, free = disk_needed(self._plan) - held, shutil.disk_usage(self._folder).free
            if free < needed:
                log.warning(
                    f"checkpoints may need {needed / 1e9:.3g} GB more, but {self._folder} has {free / 1e9:.3g} GB free"
                )
        self._ranks.wait_for_all()

    def save(self, progress: Progress) -> None:
        self._write(checkpoints.path_of(self._folder, progress.step), progress)
        if self._ranks.is_first and not progress.health.is_suspect:
            settings = self._plan.settings.checkpoint
            best = progress.best_step if settings.best else None
            checkpoints.prune(self._folder, settings.keep, [phase.last_step for phase in self._plan.phases], best)
        self._ranks.wait_for_all()
        self._last_save = time.monotonic()
