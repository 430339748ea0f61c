"""`bertforge pretrain`: checks the job, starts or joins its ranks, trains, and exports."""

import logging
from contextlib import ExitStack

from bertforge.files import outputs
from bertforge.train import checkpoints
from bertforge.train.export import export_checkpoint
from bertforge.train.launch import own_ranks
from bertforge.train.plan import Plan, make_plan
from bertforge.train.ranks import Ranks
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import PretrainSettings
from bertforge.train.tracking import Tracker
from bertforge.train.trainer import Trainer

log = logging.getLogger(__name__)


def run_rank(plan: Plan, folder: RunFolder, ranks: Ranks) -> None:
    ranks.wait_for_all()  # every rank has checked the folder before rank 0 changes it
    with ExitStack() as stack:
        checkpoint = None
        if ranks.is_first:
            stack.enter_context(outputs.exclusive(folder.path))
            folder.check(plan)  # again, now that no other job can be writing
            checkpoint = checkpoints.latest_sound(folder.checkpoints)
        trainer = Trainer(plan, ranks, ranks.from_first(checkpoint))

        tracker = None
        if ranks.is_first:
            resolved = trainer.describe()
            summary = "{parameters:,} parameters; ranks={ranks} device={device} precision={precision} kernels={kernels}"
            log.info(summary.format(**resolved))
            if checkpoint:
                log.info("resuming from %s", checkpoint)
            checkpoints.set_aside_later(folder.checkpoints, trainer.step)
            tracker = stack.enter_context(Tracker(plan, folder, trainer.step, resolved))
        trainer.train(folder, tracker)
        if ranks.is_first:
            export_checkpoint(checkpoints.list_checkpoints(folder.checkpoints)[-1], folder.model)


def run(settings: PretrainSettings, command: list[str]) -> None:
    """`command` starts this same job again: local ranks are copies of it."""
    plan, folder = make_plan(settings), RunFolder(settings.out)
    folder.check(plan)
    if folder.is_finished:
        log.info("this run is finished: its model is in %s", folder.model)
        return
    with own_ranks(settings.device, settings.nproc, command) as ranks:
        if ranks:
            run_rank(plan, folder, ranks)
