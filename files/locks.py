"""Keeping a second job out of a folder, without letting a dead job keep anyone out.

The lock is a lease that its holder keeps renewing, because on cluster file systems `flock` may be off, or local to a
node. A dead holder's lease is taken at once on the same machine, and elsewhere once it has gone unrenewed for a minute.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from bertforge.files.errors import UserError
from bertforge.files.remote.lease import leased
from bertforge.files.remote.urls import Url

log = logging.getLogger(__name__)

LEASE = ".lock"
RENEW_SECONDS, EXPIRY_SECONDS = 2.0, 60.0


def _taken(out: Path, lease: SoftFileLease) -> UserError:
    who = f" (process {owner.pid} on {owner.hostname})" if (owner := lease.owner) else ""
    return UserError(f"another job{who} is writing to out={out}. Wait for it, or choose another out.")


def _renewed_at(out: Path) -> float | None:
    with suppress(FileNotFoundError), (out / LEASE).open() as file:  # opening makes NFS look again
        return os.fstat(file.fileno()).st_mtime
    return None


def exclusive(out: Path | Url) -> AbstractContextManager[Callable[[], None]]:
    """Yields a check, to call before a write that matters, which raises if another job has taken the folder since."""
    return leased(out / LEASE) if isinstance(out, Url) else _leased_on_disk(out)


@contextmanager
def _leased_on_disk(out: Path) -> Iterator[Callable[[], None]]:
    out.mkdir(parents=True, exist_ok=True)
    lease = SoftFileLease(
        out / LEASE, lease_duration=EXPIRY_SECONDS, heartbeat_interval=RENEW_SECONDS, thread_local=False
    )
    renewed, job_file, job = _renewed_at(out), out / f"{LEASE}-job", os.environ.get("SLURM_JOB_ID", "")
    # GPUs should not idle for a lease that is long dead, or that this Slurm job held before it was requeued.
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    was_ours = is_requeued and job_file.exists() and job_file.read_text() == job
    if renewed and (was_ours or time.time() - renewed > 10 * EXPIRY_SECONDS):
        lease.force_break()
    try:
        with suppress(Timeout):
            lease.acquire(timeout=0)
        if not lease.is_locked:
            log.info("waiting up to %.0f s to see whether the job that last used %s is alive", EXPIRY_SECONDS, out)
            lease.acquire(timeout=2 * EXPIRY_SECONDS, cancel_check=lambda: _renewed_at(out) not in (renewed, None))
    except Timeout:
        raise _taken(out, lease) from None

    def check() -> None:
        if (owner := lease.owner) and owner.token != lease.token:
            raise _taken(out, lease)

    try:
        job_file.write_text(job)
        yield check
    finally:
        job_file.unlink(missing_ok=True)
        lease.release()
