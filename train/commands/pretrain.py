"""`bertforge pretrain`: checks the job, and starts or joins its ranks."""

import logging

from bertforge.train.budget.spending import command_start
from bertforge.train.commands.dry_run import describe_run
from bertforge.train.commands.pretrain_plan import make_plan
from bertforge.train.distributed.launch import own_ranks
from bertforge.train.invocation import Invocation
from bertforge.train.probing.probe import prepare_probe
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import PretrainSettings
from bertforge.train.trainer import train

log = logging.getLogger(__name__)


def run(settings: PretrainSettings, command: list[str], invocation: Invocation | None = None) -> None:
    """`command` starts this same job again: local ranks are copies of it."""
    started = command_start()
    plan, folder = make_plan(settings), RunFolder(settings.out, invocation)
    folder.check(plan)
    if settings.dry_run:
        print(describe_run(plan, folder))
    elif folder.is_finished:
        log.info("this run is finished: its model is in %s", folder.model)
    else:
        probe = prepare_probe(settings.probe, plan)
        with own_ranks(settings.device, settings.nproc, command) as ranks:
            if ranks:  # None in a process that only started the ranks
                train(plan, folder, ranks, started, probe)
