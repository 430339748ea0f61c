"""Saving a running job: a snapshot on rank 0, a thread that writes it while training goes on, and what to keep."""

import copy
import dataclasses
import logging
import math
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from bertforge.files.errors import UserError
from bertforge.files.outputs import PARTIAL
from bertforge.model.config import ModelConfig
from bertforge.model.hf_names import count_parameters
from bertforge.model.tensor_files import InParts
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.train.checkpoint import checkpoints
from bertforge.train.checkpoint.origin import Origin
from bertforge.train.checkpoint.snapshot import Snapshot
from bertforge.train.checkpoint.state import TrainingState
from bertforge.train.distributed.engine import MOMENTS, WEIGHTS, Engine
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.settings import CheckpointSettings

log = logging.getLogger(__name__)


def disk_needed(config: ModelConfig, settings: CheckpointSettings, stages: int) -> int:
    """At the most: the latest checkpoints and one being written, the best, earlier stages' last, and the export."""
    kept = settings.keep + 1 + settings.best + stages - 1
    return 4 * count_parameters(config) * (3 * kept + 1)


@dataclasses.dataclass(frozen=True)
class FixedContent:
    """What is the same in all of a run's checkpoints."""

    tokenizer: Tokenizer
    frozen: dict[str, Tensor]  # the weights that the engine does not train
    job: dict[str, object]  # the settings that a resume may not change
    phase_ends: list[int]
    before_decay: int | None
    origin: Origin


class Saver:
    """One save is written at a time. The thread makes no collective call."""

    def __init__(
        self,
        engine: Engine,
        ranks: Ranks,
        folder: Path,
        settings: CheckpointSettings,
        fixed: FixedContent,
        check_lock: Callable[[], None] | None,
    ) -> None:
        self._engine, self._ranks, self._folder = engine, ranks, folder
        self._settings, self.fixed, self._check_lock = settings, fixed, check_lock
        self._snapshot = Snapshot(engine, ranks)
        self._writer: threading.Thread | None = None
        self._failure: Exception | None = None
        self._last_save = time.monotonic()
        self.latest_step: int | None = None  # that this start has saved
        self.trial_seconds = 0.0, 0.0  # on rank 0: how long the trial save held training up, and took to write

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._last_save > 60 * (self._settings.minutes or math.inf)

    def _write(
        self, target: Path, config: ModelConfig, state: TrainingState, counters: dict[str, object], prunes: bool
    ) -> None:
        fixed, settings = self.fixed, self._settings
        try:
            weights: dict[str, Tensor | InParts] = {**fixed.frozen, **self._snapshot.tensors(WEIGHTS)}
            moments = {name: self._snapshot.tensors(name) for name in MOMENTS}
            record = dataclasses.asdict(state) | counters | {"job": fixed.job, "last_step": fixed.phase_ends[-1]}
            record["origin"] = fixed.origin
            if self._check_lock:
                self._check_lock()
            checkpoints.write_checkpoint(target, config, fixed.tokenizer, weights, moments, record)
            if prunes:
                best = state.best_step if settings.best else None
                named = {checkpoints.BEST: best, checkpoints.BEFORE_DECAY: fixed.before_decay}
                checkpoints.prune(self._folder, settings.keep, fixed.phase_ends, named)
        except OSError as error:
            self._failure = UserError(
                f"cannot save step {state.step} in {self._folder}: {error.strerror or error}. Earlier checkpoints "
                "are intact. Free some disk space or lower checkpoint.keep, and run the same command again."
            )
        except Exception as error:  # for the training loop to raise
            self._failure = error

    def _start(self, target: Path, state: TrainingState, prunes: bool) -> None:
        self.join()
        self._snapshot.take()
        if self._ranks.is_rank_zero:
            arguments = (target, self._engine.config, copy.deepcopy(state), self._engine.counters(), prunes)
            # A daemon, so that a second Ctrl-C need not wait for it.
            self._writer = threading.Thread(target=self._write, args=arguments, daemon=True)
            self._writer.start()

    def join(self) -> None:
        """Waits for the save that this rank is writing, if there is one."""
        if self._writer:
            self._writer.join()
        self.raise_failure()

    def raise_failure(self) -> None:
        """If a save in the background has failed. It does not wait for one that is under way."""
        if failure := self._failure:
            self._failure = None
            raise failure

    def trial_save(self, state: TrainingState) -> None:
        """A real save that is thrown away, so that a run which cannot save stops before it costs anything."""
        if self._ranks.is_rank_zero:
            checkpoints.remove_leftovers(self._folder)
        start = time.perf_counter()
        self._start(self._folder / f".step-trial{PARTIAL}", state, prunes=False)
        stop = time.perf_counter() - start
        self.join()
        self.trial_seconds = stop, time.perf_counter() - start - stop
        if self._ranks.is_rank_zero:
            checkpoints.remove_leftovers(self._folder)
            held = sum(path.stat().st_size for path in self._folder.glob("step-*/*"))
            stages = len(self.fixed.phase_ends) + bool(self.fixed.before_decay)
            needed = (disk_needed(self._engine.config, self._settings, stages) - held) / 1e9
            free = shutil.disk_usage(self._folder).free / 1e9
            if free < needed:
                log.warning("checkpoints may need %.3g GB more, but %s has %.3g GB free", needed, self._folder, free)
        self._ranks.barrier()

    def save(self, state: TrainingState, wait: bool) -> None:
        """Every rank must call it. With `wait`, none returns before the checkpoint is on the disk."""
        self._start(checkpoints.path_of(self._folder, state.step), state, not state.health.is_suspect)
        if wait:
            self.join()
            self._ranks.barrier()
        self._last_save, self.latest_step = time.monotonic(), state.step

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """A run that ends in an error still finishes the checkpoint that it had begun."""
        if failure is not KeyboardInterrupt:
            self.join()
