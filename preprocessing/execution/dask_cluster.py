"""A Dask cluster for one job: the scheduler in the job's process, and a worker process for each core.

Whoever can talk to Dask can run code as its owner. So every connection needs the TLS key that is made for the job, and
lies in a private folder, and Dask's plain HTTP pages are turned off.
"""

import logging
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
from distributed import Scheduler, Security, SpecCluster

from bertforge.files.errors import ResumableError
from bertforge.files.processes import PARENT_VARIABLE, WORKER_VARIABLES
from bertforge.files.stores import Location
from bertforge.preprocessing.settings import DaskSettings

log = logging.getLogger(__name__)

NO_PAGES = "127.0.0.1:0"  # Dask always opens this port, but is given no routes to serve on it
# srun would take these as requests for its own tasks. They may even be those of the job that submitted this one.
_NOT_FOR_SRUN = ("SLURM_NTASKS_PER_", "SLURM_MEM_PER_", "SLURM_CPU_BIND", "SLURM_TRES_PER_TASK")


def closed_config(credentials: Path) -> dict[str, Any]:
    config: dict[str, Any] = {"distributed.comm.require-encryption": True, "distributed.comm.default-scheme": "tls"}
    config["distributed.comm.tls.ca-file"] = str(credentials)
    for role in ("scheduler", "worker", "client"):
        config |= {f"distributed.comm.tls.{role}.cert": str(credentials), f"distributed.comm.tls.{role}.key": None}
    return config | {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}


def quieten() -> None:
    for name in ("distributed", "tornado", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


def _make_credentials(path: Path) -> None:
    made = Security.temporary()
    path.unlink(missing_ok=True)
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(made.tls_client_key + made.tls_client_cert)


def _node_address() -> str:
    """As Slurm knows it: a node's name need not be one that resolves."""
    with suppress(OSError, KeyError):
        shown = subprocess.run(
            ["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]], capture_output=True, text=True
        )
        if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
            return found[1]
    return socket.gethostname()


def _start_workers(address: str, credentials: Path, workers: int, slurm: bool) -> list[subprocess.Popen]:
    command = [sys.executable, "-P", "-m", "bertforge.preprocessing.execution.dask_worker", address, str(credentials)]
    if not slurm:
        environment = {**os.environ, **WORKER_VARIABLES, PARENT_VARIABLE: str(os.getpid())}
        return [subprocess.Popen(command, env=environment) for _ in range(workers)]
    nodes = min(int(os.environ["SLURM_JOB_NUM_NODES"]), workers)
    # The step outlives a lost task or node, whose items Dask gives to the others.
    srun = ["srun", "--export=ALL", "--quiet", "--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--distribution=cyclic"]
    srun += [f"--nodes={nodes}", f"--ntasks={workers}", "--cpus-per-task=1"]
    srun += shlex.split(os.environ.get("BERTFORGE_SRUN_FLAGS", ""))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_SRUN)}
    return [subprocess.Popen([*srun, *command], env=environment | WORKER_VARIABLES, stdin=subprocess.DEVNULL)]


def _stop(processes: list[subprocess.Popen], patience: float) -> None:
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        process.terminate()
    for process in processes:
        process.wait()


@contextmanager
def dask_cluster(settings: DaskSettings, workers: int, scratch: Location) -> Iterator[tuple[str, Callable[[], None]]]:
    """(the scheduler's address, a check that raises once no worker is left)"""
    quieten()
    if settings.address:
        yield settings.address, lambda: None
        return
    with ExitStack() as stack:
        if not isinstance(scratch, Path):  # the key stays out of a bucket, in a folder that Slurm's nodes share
            private = tempfile.TemporaryDirectory(prefix=".bertforge-", dir=Path.cwd() if settings.slurm else None)
            scratch = Path(stack.enter_context(private))
        credentials, host = scratch / "dask.pem", _node_address() if settings.slurm else "127.0.0.1"
        _make_credentials(credentials)
        stack.callback(credentials.unlink)
        stack.enter_context(dask.config.set(closed_config(credentials)))
        options = {"host": host, "port": 0, "protocol": "tls", "dashboard": False, "dashboard_address": NO_PAGES}
        cluster = SpecCluster(
            scheduler={"cls": Scheduler, "options": options}, security=Security(), shutdown_on_close=False
        )
        processes: list[subprocess.Popen] = []
        stack.callback(_stop, processes, patience=5 if settings.slurm else 0)  # they end when the scheduler does
        stack.callback(cluster.close)
        processes += _start_workers(cluster.scheduler_address, credentials, workers, settings.slurm)
        log.info("started %d Dask worker%s at %s", workers, "s" if workers > 1 else "", cluster.scheduler_address)

        def check_workers() -> None:
            if all(process.poll() is not None for process in processes):
                raise ResumableError("every Dask worker has ended. If memory ran out, lower workers.")

        yield cluster.scheduler_address, check_workers
