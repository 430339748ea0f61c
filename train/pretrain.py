"""`bertforge pretrain`: checks the job, starts or joins its ranks, trains, and exports."""

import getpass
import logging
import os
import tempfile
from contextlib import ExitStack

import torch

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.kernels.devices import device_type
from bertforge.train import checkpoints
from bertforge.train.export import export_checkpoint
from bertforge.train.launch import run_local_ranks
from bertforge.train.placement import Placement, launched_placement
from bertforge.train.plan import Plan, make_plan
from bertforge.train.ranks import Ranks, join_ranks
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
        trainer.train(folder.checkpoints, tracker)
        if ranks.is_first:
            export_checkpoint(checkpoints.list_checkpoints(folder.checkpoints)[-1], folder.model)


def run(settings: PretrainSettings, command: list[str]) -> None:
    """`command` starts this same job again: local ranks are copies of it."""
    # Triton's default is in the home folder, where ranks on several nodes hang on each other's locks.
    os.environ.setdefault(
        "TRITON_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"bertforge-triton-{getpass.getuser()}")
    )
    plan, folder = make_plan(settings), RunFolder(settings.out)
    folder.check(plan)
    if folder.is_finished:
        log.info("this run is finished: its model is in %s", folder.model)
        return
    device = device_type(settings.device)
    placement = launched_placement()
    if placement is None:
        count = settings.nproc or (torch.cuda.device_count() if device == "cuda" else 1)
        if device == "cuda" and count > torch.cuda.device_count():
            raise UserError(f"nproc={count}, but there are only {torch.cuda.device_count()} GPUs. Lower nproc.")
        if count > 1:
            run_local_ranks(command, count)
            return
    elif settings.nproc not in (None, placement.local_size, placement.size):
        raise UserError(f"nproc={settings.nproc}, but the launcher started {placement.size} ranks. Leave nproc out.")
    with join_ranks(placement or Placement(), device) as ranks:
        run_rank(plan, folder, ranks)
