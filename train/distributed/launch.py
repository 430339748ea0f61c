"""Starting a command's ranks. Local ones are child processes, which end together and never outlive the command."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bertforge.files.errors import UserError
from bertforge.files.processes import PARENT_VARIABLE, usable_cores
from bertforge.kernels.selection.devices import device_type
from bertforge.train.distributed import signals
from bertforge.train.distributed.placement import RENDEZVOUS_VARIABLE, Placement, launched_placement
from bertforge.train.distributed.ranks import Ranks, join_ranks


def _wait_for_all(ranks: list[subprocess.Popen]) -> None:
    forwarded: set[int] = set()
    while True:
        # A terminal gives Ctrl-C to the ranks as well, and a second one would cut their save short.
        for number in signals.received - forwarded:
            forwarded.add(number)
            for rank in ranks:
                rank.send_signal(signal.SIGTERM if number == signal.SIGINT else number)
        codes = [rank.poll() for rank in ranks]
        for index, code in enumerate(codes):
            if code and code < 0:
                hint = " (out of memory? lower micro_batch_tokens or nproc)" if code == -signal.SIGKILL else ""
                name = signal.Signals(-code).name
                raise UserError(f"rank {index} was ended by {name}{hint}. The same command resumes the run.")
        if any(codes):
            interrupted = signal.SIGINT in forwarded and codes[0] == signals.EXIT_STOPPED
            raise SystemExit(signals.EXIT_INTERRUPTED if interrupted else next(filter(None, codes)))  # it has said why
        if None not in codes:
            return
        time.sleep(0.05)


def run_local_ranks(command: list[str], count: int) -> None:
    with tempfile.TemporaryDirectory(prefix="bertforge-ranks-") as folder:
        defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // count))}
        if sys.platform == "linux":
            defaults["GLOO_SOCKET_IFNAME"] = "lo"
        shared = {
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            RENDEZVOUS_VARIABLE: f"file://{folder}/store",  # needs no free port
            PARENT_VARIABLE: str(os.getpid()),
        }
        ranks: list[subprocess.Popen] = []
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)  # inherited: a rank unblocks them when ready
            for rank in map(str, range(count)):
                environment = {**defaults, **os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
                ranks.append(subprocess.Popen(command, env=environment))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
            _wait_for_all(ranks)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.wait()


@contextmanager
def own_ranks(device_choice: str, nproc: int | None, command: list[str]) -> Iterator[Ranks | None]:
    """The ranks that this process is one of; or None, once copies of `command` have done the work as local ranks."""
    # Triton's default is in the home folder, where ranks on several nodes hang on each other's locks.
    os.environ.setdefault("TRITON_CACHE_DIR", f"{tempfile.gettempdir()}/bertforge-triton-{os.getuid()}")
    device, placement = device_type(device_choice), launched_placement()
    if placement is None:
        count = nproc or (torch.cuda.device_count() if device == "cuda" else 1)
        if device == "cuda" and count > torch.cuda.device_count():
            raise UserError(f"nproc={count}, but there are only {torch.cuda.device_count()} GPUs. Lower nproc.")
        if count > 1:
            run_local_ranks(command, count)
            yield None
            return
    elif nproc not in (None, placement.local_size, placement.size):
        raise UserError(f"nproc={nproc}, but the launcher started {placement.size} ranks. Leave nproc out.")
    with join_ranks(placement or Placement(), device) as ranks:
        yield ranks
