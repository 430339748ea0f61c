"""`bertforge pretrain`: checks the job, and starts or joins its ranks."""

import logging

from bertforge.preprocessing.shards.cache import BatchCache
from bertforge.train.budget.spending import command_start
from bertforge.train.budget.work import objective_of
from bertforge.train.commands.dry_run import describe_run
from bertforge.train.commands.pretrain_plan import make_plan
from bertforge.train.distributed.launch import own_ranks
from bertforge.train.invocation import Invocation
from bertforge.train.plan import Plan
from bertforge.train.probing.probe import prepare_probe
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import PretrainSettings
from bertforge.train.trainer import train

log = logging.getLogger(__name__)


def _cache_remote_shards(plan: Plan, settings: PretrainSettings) -> None:
    if splits := [split for phase in plan.phases for split in objective_of(phase).shards.remote_splits]:
        cache = BatchCache(settings.cache.folder, int(settings.cache.gb * 1e9))
        log.info("keeping up to %.3g GB of %s in %s", cache.limit / 1e9, settings.data, cache.folder)
        for split in splits:
            split.cache = cache
            split.patience = settings.hang_seconds / 3  # a silent store is named, before the watchdog ends the job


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
                _cache_remote_shards(plan, settings)
                train(plan, folder, ranks, started, probe)
