"""The local runner's worker processes, which last for the whole job.

Beam's own would start anew for each pipeline, take a fixed share of its items, and be served from ports that are open
to the network without a password. So Beam runs in the job's process, and its threads hand their items to these.
"""

import multiprocessing
import os
import queue
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from bertforge.files.errors import ResumableError
from bertforge.files.processes import PARENT_VARIABLE, WORKER_VARIABLES

_WORKER = "bertforge.preprocessing.execution.local_worker"


class LocalWorkers:
    def __init__(self, most: int) -> None:
        self._most = most
        self._processes: list[subprocess.Popen] = []
        self._idle: queue.SimpleQueue[tuple[subprocess.Popen, Connection]] = queue.SimpleQueue()
        self.failure: BaseException | None = None

    @property
    def started(self) -> int:
        return len(self._processes)

    def start(self, count: int) -> None:
        """Call it from the main thread: a worker ends when the thread that started it does."""
        environment = {**os.environ, **WORKER_VARIABLES, PARENT_VARIABLE: str(os.getpid())}
        while len(self._processes) < min(count, self._most):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                command = [sys.executable, "-P", "-m", _WORKER, str(theirs.fileno())]
                process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
            self._processes.append(process)
            self._idle.put((process, ours))

    def run(self, order: bytes) -> None:
        """On the next free worker. After a `failure` nothing more is run, so that the pipeline ends."""
        process, connection = self._idle.get()
        try:
            if not self.failure:
                connection.send_bytes(order)
                if error := connection.recv():
                    self._fail(error)
        except (EOFError, OSError):
            self._fail(ResumableError(f"a worker died (exit code {process.wait()}). If memory ran out, lower workers."))
        finally:
            self._idle.put((process, connection))

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.stop()

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()


running: dict[int, LocalWorkers] = {}  # by id, since a DoFn is pickled even if it stays in this process


@contextmanager
def local_workers(most: int) -> Iterator[LocalWorkers]:
    workers = LocalWorkers(most)
    running[id(workers)] = workers
    try:
        yield workers
    finally:
        workers.failure = workers.failure or KeyboardInterrupt()
        workers.stop()  # before the job removes the folder that they write to
        del running[id(workers)]
