"""One rank's way through a run, pretraining or fine-tuning: it resumes or starts, trains, and exports."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack

import psutil

from bertforge.files.locks import exclusive
from bertforge.train.checkpoint import checkpoints
from bertforge.train.checkpoint.export import export_checkpoint
from bertforge.train.checkpoint.saver import Saver
from bertforge.train.distributed import signals
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.distributed.watchdog import watchdog
from bertforge.train.learner import make_learner
from bertforge.train.monitor.tracking import Tracker
from bertforge.train.plan import Plan
from bertforge.train.run_folder import RunFolder
from bertforge.train.trainer import Trainer

log = logging.getLogger(__name__)


def _stop_if_told(ranks: Ranks) -> None:
    """During start-up there is nothing to save. USR1 waits for one step, so that a requeued job gets somewhere."""
    terminated, interrupted = ranks.any([number in signals.received for number in (signal.SIGTERM, signal.SIGINT)])
    if terminated or interrupted:
        log.info("stopped during start-up, as asked. The same command starts again.")
        raise signals.Stopped(signals.EXIT_INTERRUPTED if interrupted else signals.EXIT_STOPPED)


def run_rank(plan: Plan, folder: RunFolder, ranks: Ranks, started: float | None = None) -> None:
    """Start-up counts from the time `started`, or else from the start of the process."""
    started = started or psutil.Process().create_time()
    _stop_if_told(ranks)  # also a barrier: every rank has checked the folder before rank 0 changes it
    with ExitStack() as stack:
        still_ours: Callable[[], None] = lambda: None  # noqa: E731
        checkpoint = branch_point = None
        tunings = []
        if ranks.is_first:
            still_ours = stack.enter_context(exclusive(folder.path))
            folder.check(plan)  # again, now that no other job can be writing
            checkpoint = checkpoints.latest_sound(folder.checkpoints)
            branch_point = None if checkpoint else plan.branch_point()
            tunings = folder.read_tunings()
        checkpoint, branch_point = ranks.from_first((checkpoint, branch_point))
        learner = make_learner(plan, ranks, checkpoint, branch_point, tunings)
        _stop_if_told(ranks)

        tracker = None
        if ranks.is_first:
            summary = "{parameters:,} parameters; ranks={ranks} device={device} precision={precision} kernels={kernels}"
            log.info(summary.format(**learner.resolved))
            if checkpoint or branch_point:
                log.info("resuming from %s", checkpoint or branch_point)
            checkpoints.set_aside_later(folder.checkpoints, learner.progress.step)
            tracker = stack.enter_context(Tracker(plan, folder, learner.progress.step, learner.resolved, started))
            folder.keep_tunings([choice.tuning for choice in learner.choices.values() if choice.tuning])
        saver = stack.enter_context(Saver(plan, learner, ranks, folder.checkpoints, still_ours))
        trainer = Trainer(plan, ranks, learner, saver, tracker)
        trainer.rehearse()
        with watchdog(ranks, plan.settings.hang_seconds):
            trainer.train()
            if ranks.is_first:
                step = (plan.exports_best and learner.progress.best_step) or plan.last_step
                export_checkpoint(checkpoints.path_of(folder.checkpoints, step), folder.model)
            ranks.wait_for_all()  # or ranks that had exited cleanly could hide a failed export from srun
