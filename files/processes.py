"""What a job knows about its share of the machine, and how it and its child processes end."""

import atexit
import ctypes
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_STARTED = time.time_ns()
PARENT_VARIABLE = "BERTFORGE_PARENT"
# A worker has one core.
WORKER_VARIABLES = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def usable_cores() -> int:
    """The cores of this process, which under Slurm are fewer than the node's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def process_name() -> str:
    """Tells this thread from all others of a job, on any node and in any earlier attempt."""
    return f"{socket.gethostname()}-{threading.get_native_id()}-{_STARTED:x}"


def collect_garbage_less_often() -> None:
    """At Python's own setting, a fifth of the time that torch or Beam takes to import goes to the collector."""
    gc.set_threshold(50_000, 50)


def keep_few_plans() -> None:
    """On a CPU, oneDNN keeps a plan for each shape. Batches differ in shape, and their plans break the heap up."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "4")


def die_with_parent() -> None:
    """Has the kernel kill this process when the one named in PARENT_VARIABLE ends, even by `kill -9`."""
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent is None or sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(parent):  # it ended before the request took hold
        os._exit(1)


def run_without_teardown(program: Callable[[], int]) -> int:
    """The process will end with the program's exit code, after the exit handlers and before the interpreter's teardown.

    In that, a thread of gloo or Arrow that asks for the GIL aborts the process.
    """
    code = 1

    @atexit.register  # before any library's, so that it runs after theirs
    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)

    try:
        code = program()
    except SystemExit as ending:  # of local ranks, which have said why
        code = ending.code if isinstance(ending.code, int) else 1
    return code
