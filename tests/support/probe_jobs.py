"""Several `pretrain` commands on one set of real ranks, with faults planted in their probes.

usage: probe_jobs.py RANKS JSON_JOBS
"""

import gc
import itertools
import json
import os
import signal
import sys
import time
from contextlib import nullcontext
from unittest.mock import patch

import torch

from bertforge.cli.dispatch import dispatch
from bertforge.files.errors import UserError
from bertforge.files.processes import run_without_teardown
from bertforge.train.budget import measuring
from bertforge.train.commands import pretrain
from bertforge.train.distributed import signals, watchdog
from bertforge.train.distributed.launch import run_local_ranks
from bertforge.train.distributed.placement import launched_placement
from bertforge.train.distributed.ranks import join_ranks
from bertforge.train.probing import prober
from bertforge.train.probing.model_copy import ModelCopy
from support import pretend_clock
from support.commands import execute
from support.forking import Forked

PROBE_STEP, SCORING = 5, 10  # seconds on the pretend clock; the second is for six batches' forward passes


def run_jobs(count, jobs, **options):
    """A job is (its faults, its arguments). The faults are by the probe's number, from 1; 0 is the trial."""
    command = [sys.executable, __file__, count, json.dumps(jobs, default=str)]
    return execute(command, start=Forked, **{"WANDB_MODE": "disabled", **options})


def strike(fault, check_in, pids):
    if fault == "memory":
        torch.empty(1 << 60, dtype=torch.uint8)
    elif fault == "hang":
        time.sleep(600)
    elif fault == "slow":
        for _ in range(45):
            time.sleep(0.1)
            check_in()
    elif fault:  # a signal for the last rank, in a probe that would never end
        os.kill(pids[-1], signal.Signals[fault])
        while True:
            check_in()


def with_faults(faults, pids):
    numbers, build = itertools.count(), ModelCopy.__init__

    def faulty(copy, probe, weights, device, check_in):
        build(copy, probe, weights, device, check_in)
        strike(faults.get(str(next(numbers))), check_in, pids)

    return patch.object(ModelCopy, "__init__", faulty)


def install_clock():
    pretend_clock.install()
    clock, in_probes = measuring.time, [0]
    prober.time, prober._TIMED_SECONDS, in_the_run = clock, PROBE_STEP, clock.time
    clock.time = clock.perf_counter = clock.monotonic = lambda: in_the_run() + in_probes[0]

    def taking(seconds, function):
        def timed(*arguments, **options):
            in_probes[0] += seconds
            return function(*arguments, **options)

        return timed

    ModelCopy.train_step = taking(PROBE_STEP, ModelCopy.train_step)
    ModelCopy._logits = taking(SCORING, ModelCopy._logits)


def main():
    if not (placement := launched_placement()):
        run_local_ranks([sys.executable, __file__, *sys.argv[1:]], int(sys.argv[1]))
        return 0
    signals.defer_stop_signals()
    gc.collect = lambda *_: 0  # DeepSpeed collects a dozen times as it starts
    watchdog._BEAT_SECONDS = 0.1
    with join_ranks(placement, "cpu") as ranks:
        pretrain.own_ranks, pids = lambda *_: nullcontext(ranks), ranks.all_gather(os.getpid())
        for faults, arguments in json.loads(sys.argv[2]):
            if any(word.startswith("gpu_hours=") for word in arguments):
                install_clock()
            ending = "finished"
            try:
                with with_faults(faults, pids):
                    dispatch(["pretrain", *arguments], ranks.rank)
            except signals.Stopped as stop:
                ending = f"exit {stop.exit_code}"
            except UserError as error:
                ending = str(error)
            signals.received.clear()
            ranks.barrier()
            if ranks.is_rank_zero:
                print(ending, flush=True)
    return 0


if __name__ == "__main__":
    run_without_teardown(main)
