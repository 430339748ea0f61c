"""Requests to stop, and the ways a rank ends. Imports no torch: the handlers must be in place before that second."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
EXIT_STOPPED, EXIT_LOST_RANK, EXIT_INTERRUPTED = 75, 76, 130  # the job script requeues on the first two

received: set[int] = set()


class Stopped(Exception):
    """The run ended early because it was asked to, and lost nothing."""

    def __init__(self, interrupted: bool) -> None:
        self.exit_code = EXIT_INTERRUPTED if interrupted else EXIT_STOPPED


def was_interrupted() -> bool:
    """By Ctrl-C."""
    return signal.SIGINT in received


def _note(number: int, _: object) -> None:
    if number == signal.SIGINT and number in received:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait
    received.add(number)


def defer_stop_signals() -> None:
    """From now on they are only noted, and the training loop acts on them when all ranks can."""
    for number in STOP_SIGNALS:
        signal.signal(number, _note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # `nproc` starts its ranks with them blocked


def handle_stop_signals(action: signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, action)


def give_up_on_other_ranks() -> NoReturn:
    """At once, since an orderly exit would wait for them."""
    sys.stderr.flush()
    os._exit(EXIT_LOST_RANK)


def mark_real_error() -> None:
    """Tells the job script not to requeue. srun gives it only the highest exit code, that of a rank which it killed."""
    if mark := os.environ.get("BERTFORGE_ERROR_MARK"):
        with suppress(OSError):
            Path(mark).touch()
