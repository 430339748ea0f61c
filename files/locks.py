"""Keeping a second job out of a folder, without letting a dead job keep anyone out.

`flock` settles it on one machine, and dies with its holder. On cluster file systems it may be off, or local to a node,
so the holder also keeps touching a lease file, and a lease that nobody touches any more is taken over.
"""

import fcntl
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError

log = logging.getLogger(__name__)

LEASE = ".lock"
RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 60.0


def _taken(out: Path, holder: dict[str, Any]) -> UserError:
    who = f" (process {holder['pid']} on {holder['host']})" if {"pid", "host"} <= set(holder) else ""
    return UserError(f"another job{who} is writing to out={out}. Wait for it, or choose another out.")


def _read(lease: Path) -> tuple[dict[str, Any], int | None]:
    """(holder, when it last renewed). Opening the file makes NFS look again, where a stat may be cached."""
    try:
        with lease.open() as file:
            renewed = os.fstat(file.fileno()).st_mtime_ns
            with suppress(ValueError):
                return json.load(file), renewed
            return {}, renewed
    except FileNotFoundError:
        return {}, None


def _wait_until_dead(out: Path, own: dict[str, Any], has_flock: bool) -> None:
    holder, renewed = _read(out / LEASE)
    same_machine = has_flock and holder.get("host") == own["host"]
    earlier_attempt = own["job"] and holder.get("job") == own["job"] and holder.get("attempt") != own["attempt"]
    if renewed is None or same_machine or earlier_attempt:
        return
    # The file's time and ours come from different clocks, so only a very old lease is taken on its date alone.
    if time.time() - renewed / 1e9 < 10 * EXPIRY_SECONDS:
        log.info("waiting up to %.0f s to see whether the job that last used %s is alive", EXPIRY_SECONDS, out)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline and (latest := _read(out / LEASE)[1]) is not None:
            if latest != renewed:
                raise _taken(out, holder)
            time.sleep(RENEW_SECONDS / 5)


def _flock(descriptor: int, out: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _taken(out, _read(out / LEASE)[0]) from None
    except OSError:
        return False
    return True


@contextmanager
def exclusive(out: Path) -> Iterator[Callable[[], None]]:
    """Yields a check, to call before a write that matters, which raises if another job has taken the folder since."""
    out.mkdir(parents=True, exist_ok=True)
    lease, released = out / LEASE, threading.Event()
    own = {"host": socket.gethostname(), "pid": os.getpid(), "token": secrets.token_hex(8)}
    own |= {"job": os.environ.get("SLURM_JOB_ID"), "attempt": os.environ.get("SLURM_RESTART_COUNT")}

    def still_held() -> None:
        if (holder := _read(lease)[0]) and holder != own:
            raise _taken(out, holder)

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(OSError):
                os.utime(lease)

    descriptor = os.open(out, os.O_RDONLY)
    try:
        _wait_until_dead(out, own, _flock(descriptor, out))
        lease.write_text(json.dumps(own))
        threading.Thread(target=renew, daemon=True).start()
        yield still_held
    finally:
        released.set()
        if _read(lease)[0] == own:
            lease.unlink()
        os.close(descriptor)
