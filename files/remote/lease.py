"""A lease on a folder in a store, which has no locks: a small object that names its holder, who keeps rewriting it.

Where the store has no conditional writes, two jobs that start in the same moment may both take it. The one that was
overwritten then stops at its next check.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from bertforge.files.errors import ResumableError, StoreError
from bertforge.files.remote.clients import store_of
from bertforge.files.remote.urls import Url

log = logging.getLogger(__name__)

RENEW_SECONDS, EXPIRY_SECONDS = 10.0, 60.0


def _machine() -> str:
    """The same for processes that can see each other. Machines and containers may share a host name."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _start_of(pid: int) -> float | None:
    """None if the process has ended."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return process.create_time()
    return None


class _Lease:
    def __init__(self, url: Url) -> None:
        self._url, self._store = url, store_of(url)
        self._own = {"token": uuid.uuid4().hex, "machine": _machine(), "host": socket.gethostname(), "pid": os.getpid()}
        self._own |= {"started": _start_of(os.getpid()), "job": os.environ.get("SLURM_JOB_ID", "")}

    def _holder(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self._store.read(self._url)))
        return {}

    def _look(self) -> tuple[str | None, dict[str, Any]]:
        """(version, holder). The version is read first, so that a write that depends on it errs towards failing."""
        found = self._store.stat(self._url)
        return (found.version, self._holder()) if found else (None, {})

    def _write(self, version: str | None) -> None:
        self._store.put_if_unchanged(self._url, json.dumps(self._own | {"renewed": time.time()}).encode(), version)

    def _is_ours(self, holder: dict[str, Any]) -> bool:
        return holder.get("token") == self._own["token"]

    def _taken(self, holder: dict[str, Any]) -> ResumableError:
        who = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
        return ResumableError(
            f"another job{who} is writing to out={self._url.parent}. Wait for it, or choose another out."
        )

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        if holder.get("machine") == self._own["machine"]:
            started = _start_of(holder["pid"])
            return started is not None and abs(started - holder["started"]) < 2  # a process's id is used again
        was_ours = os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and holder.get("job") == self._own["job"]
        if was_ours or time.time() - holder.get("renewed", 0) > 10 * EXPIRY_SECONDS:
            return False
        # Clocks differ, so a lease that is not long dead is watched.
        log.info(
            "waiting up to %.0f s to see whether the job that last used %s is alive", EXPIRY_SECONDS, self._url.parent
        )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while (now := self._holder()) == holder and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
        return now not in (holder, {})

    def take(self) -> None:
        version, holder = self._look()
        if holder and self._is_alive(holder):
            raise self._taken(holder)
        self._write(version)
        if not self._holder():  # it was given up meanwhile
            self._write(None)
        if not self._is_ours(holder := self._holder()):
            raise self._taken(holder)

    def check(self) -> None:
        if (holder := self._holder()) and not self._is_ours(holder):
            raise self._taken(holder)

    def renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(RENEW_SECONDS):
            with suppress(StoreError):  # the job's own requests report a store that stays down
                version, holder = self._look()
                if self._is_ours(holder) and not ended.is_set():
                    self._write(version)

    def give_up(self) -> None:
        if self._is_ours(self._holder()):
            self._store.remove([self._url])


@contextmanager
def leased(url: Url) -> Iterator[Callable[[], None]]:
    """Yields a check, which raises if another job has taken the lease since."""
    lease, ended = _Lease(url), threading.Event()
    lease.take()
    renewing = threading.Thread(target=lease.renew_until, args=(ended,), daemon=True)
    renewing.start()

    def end() -> None:
        renewing.join()
        with suppress(StoreError):
            lease.give_up()

    try:
        yield lease.check
    finally:
        ended.set()
        # A store that is down must not hold up the job's end. The lease then expires.
        ending = threading.Thread(target=end, daemon=True)
        ending.start()
        ending.join(RENEW_SECONDS)
