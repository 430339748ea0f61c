"""The training loop of one rank."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bertforge.files.errors import UserError
from bertforge.preprocessing.draws import draw
from bertforge.train.checkpoint.saver import Saver
from bertforge.train.data.order import Share
from bertforge.train.distributed import signals
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.learner import Learner
from bertforge.train.monitor.health import Health
from bertforge.train.monitor.speed import SpeedMeter
from bertforge.train.monitor.tracking import Tracker
from bertforge.train.objectives.objective import Validation
from bertforge.train.plan import Phase, Plan
from bertforge.train.steps import train_step, try_micro_batch

log = logging.getLogger(__name__)


@contextmanager
def _naming_the_key(most_tokens: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # A CPU's allocator, and cuBLAS's, raise plain RuntimeErrors.
        if isinstance(error, RuntimeError) and not any(
            x in str(error) for x in ("out of memory", "allocate memory", "ALLOC_FAILED")
        ):
            raise
        raise UserError(
            f"a micro-batch of {most_tokens} tokens does not fit in memory. Lower micro_batch_tokens, or set "
            "activation_checkpointing=true. Neither changes the batch, and the same out then resumes."
        ) from None


class Trainer:
    """Only rank 0 has a tracker."""

    def __init__(self, plan: Plan, ranks: Ranks, learner: Learner, saver: Saver, tracker: Tracker | None) -> None:
        self._plan, self._ranks, self._learner, self._saver, self._tracker = plan, ranks, learner, saver, tracker
        self._settings, self._engine, self._progress = plan.settings, learner.engine, learner.progress
        self._phases = list(learner.choices)
        self._most_tokens = {phase: choice.micro_batch_tokens for phase, choice in learner.choices.items()}

    def _use_kernels_of(self, phase: Phase) -> None:
        self._engine.use(self._learner.choices[phase].kernels)

    def rehearse(self) -> None:
        """Whatever would end the run on its first day in phase 2, or at its first save, ends it now."""
        for phase in self._phases:
            log.info("%s; micro_batch_tokens=%d", phase.describe(), self._most_tokens[phase])
            for warning in phase.objective.warnings(phase.batch_size):
                log.warning(warning)
            self._use_kernels_of(phase)
            with _naming_the_key(self._most_tokens[phase]):
                part = phase.objective.largest_part(-(-phase.batch_size // self._ranks.size), self._most_tokens[phase])
                try_micro_batch(self._engine, phase.objective, part, self._ranks)
        if self._phases:
            self._saver.try_out(self._progress)

    @contextmanager
    def _timed(self, event: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._tracker:
            self._tracker.record_event(event, self._progress.step, time.perf_counter() - start)

    def _validate(self, phase: Phase) -> Validation:
        with self._timed("validation"):
            return phase.objective.validate(self._engine, self._most_tokens[phase], self._ranks)

    def _validate_init(self) -> None:
        for phase in self._phases:
            if phase.objective.can_validate:
                self._use_kernels_of(phase)
                validation = self._validate(phase)
                if phase is self._phases[0] and self._tracker:
                    self._tracker.record_validation(0, validation)
                if phase is self._phases[-1]:
                    self._progress.init_loss = validation.badness

    def _votes(self) -> list[bool]:
        """(a save is overdue, this rank was told to stop, it was told so by Ctrl-C)"""
        return [self._saver.is_overdue, bool(signals.received), signal.SIGINT in signals.received]

    def _step(self, phase: Phase, share: Share, speed: SpeedMeter) -> list[bool]:
        """Returns the ranks' votes."""
        settings, progress = self._settings, self._progress
        progress.step += 1
        progress.place += phase.batch_size
        progress.tokens += int(share.all_lengths.sum())
        progress.longest_trained = max(progress.longest_trained, phase.objective.seq_len)
        torch.manual_seed(int(draw(settings.seed, progress.step, self._ranks.rank)[0]))  # for dropout
        lr, unigram_loss = phase.lr_at(progress.step), phase.objective.unigram_loss
        result = train_step(self._engine, phase.objective, share, lr, self._ranks, self._votes)
        masked = result.counts[0] if phase.objective.mask_rate else 0
        speed.count_step(share.all_lengths, masked)

        skipped = result.grad_norm is None
        if self._tracker:
            if self._is_due(settings.log_every, phase):
                skips = progress.step - self._engine.updates
                update = {"grad_norm": result.grad_norm, "lr": lr, "skipped_steps": skips, "tokens": progress.tokens}
                update |= {} if unigram_loss is None else {"unigram_loss": unigram_loss}
                self._tracker.record_training(progress.step, result.metrics | update | speed.report())
            self._tracker.count_step()
        progress.health.note_update(progress.step, skipped, self._learner.kind.dtype == torch.float16, settings.health)
        if masked and unigram_loss is not None:
            progress.health.note_loss(progress.step, result.metrics["mlm_loss"] or 0.0, unigram_loss, settings.health)
        return result.flags

    def _is_due(self, every: int, phase: Phase) -> bool:
        return self._progress.step == phase.last_step or (every > 0 and self._progress.step % every == 0)

    def _validate_save_or_stop(self, phase: Phase, votes: list[bool]) -> None:
        settings, progress = self._settings, self._progress
        self._saver.raise_failure()
        is_best = False
        if phase.objective.can_validate and self._is_due(phase.validate_every, phase):
            validation = self._validate(phase)
            is_best = progress.note_validation(validation) and settings.checkpoint.best
            if self._tracker:
                self._tracker.record_validation(progress.step, validation)
            votes = self._ranks.any(self._votes())  # again, since time has passed
        overdue, stop, interrupted = votes
        routine = (overdue or self._is_due(settings.checkpoint.every, phase)) and not progress.health.is_suspect
        if routine or stop or is_best or progress.step == phase.last_step:
            with self._timed("save"):
                self._saver.save(progress, wait=stop or progress.step == self._plan.last_step)
        if stop and progress.step < self._plan.last_step:
            log.info("saved step %d and stopped, as asked. The same command resumes the run.", progress.step)
            raise signals.Stopped(signals.EXIT_INTERRUPTED if interrupted else signals.EXIT_STOPPED)

    def _train(self, phase: Phase) -> None:
        progress, objective = self._progress, phase.objective
        # A branch may have changed the batch size or the data. On the same data it goes on from the same row.
        if progress.data != objective.fingerprint:
            progress.data, progress.place, progress.health = objective.fingerprint, 0, Health()
        self._use_kernels_of(phase)
        speed = SpeedMeter(self._plan.config, self._ranks.size * self._learner.resolved["peak_tflops"] * 1e12)
        for share in speed.timed(phase.shares(progress.step, progress.place, self._ranks, self._most_tokens[phase])):
            votes = self._step(phase, share, speed)
            self._validate_save_or_stop(phase, votes)
        log.info("length %d: %s", objective.seq_len, speed.summary())

    def train(self) -> None:
        progress = self._progress
        if self._tracker:
            self._tracker.record_start(progress.step)
        if self._plan.init and progress.step == 0 and not self._plan.config.head.outputs:
            self._validate_init()
        for phase in self._phases:
            with _naming_the_key(self._most_tokens[phase]):
                self._train(phase)
        final_loss = (progress.validation or {}).get("mlm_loss")
        if progress.init_loss and final_loss and not final_loss <= progress.init_loss:
            log.warning(
                "the model ends worse than init: validation masked-LM loss %.3f, from %.3f. Lower optimizer.lr",
                *(final_loss, progress.init_loss),
            )
