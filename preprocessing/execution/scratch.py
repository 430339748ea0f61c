"""A job's temporary folders: kept when the job is cut short, so that it can resume, and removed otherwise."""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bertforge.files import outputs
from bertforge.files.errors import ResumableError, UserError
from bertforge.files.text import read_json

log = logging.getLogger(__name__)

_RECORD = "job.json"


@dataclass(frozen=True)
class Scratch:
    built: Path  # inside out, so that a rename publishes what it holds
    work: Path
    workers: int  # of the job's first start, for which its work was divided

    def forget(self) -> None:
        """From here on the files cannot be resumed from."""
        (self.built / _RECORD).unlink(missing_ok=True)


def _work_name(out: Path) -> str:
    return f".bertforge-{hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:12]}"


def _is_private(folder: Path) -> bool:
    """The folder holds pickles and a TLS key, and scratch space is often shared."""
    with suppress(FileNotFoundError):
        return folder.lstat().st_uid == os.getuid() and not folder.is_symlink() and not folder.stat().st_mode & 0o022
    return False


def _open(out: Path, place: str | None, identity: str, workers: int) -> Scratch:
    built = out.absolute() / outputs.PARTIAL
    work = (Path(place).expanduser().absolute() if place else built) / _work_name(out)
    stored = {}
    with suppress(UserError, FileNotFoundError):
        stored = read_json(built / _RECORD)
    if stored.get("identity") == identity and stored.get("work") == str(work) and _is_private(work):
        return Scratch(built, work, stored["workers"])
    if stored:
        log.info("starting afresh: the unfinished job in %s had other settings or files, or an older Bertforge", out)
    if (earlier := Path(stored.get("work", ""))).name == work.name:  # this job's, under another scratch
        shutil.rmtree(earlier, ignore_errors=True)
    shutil.rmtree(built, ignore_errors=True)
    shutil.rmtree(work, ignore_errors=True)
    built.mkdir()
    work.parent.mkdir(parents=True, exist_ok=True)
    work.mkdir(0o700)
    outputs.write_json(built / _RECORD, {"identity": identity, "work": str(work), "workers": workers})
    return Scratch(built, work, workers)


@contextmanager
def resumable_scratch(out: Path, place: str | None, identity: str, workers: int) -> Iterator[Scratch]:
    """`place` is the `scratch` setting. An earlier start's files are taken over only if it had the same `identity`."""
    scratch, keep = _open(out, place, identity, workers), False
    try:
        yield scratch
    except ResumableError as error:
        keep = True
        raise ResumableError(f"{error} The same command resumes the job.") from None
    except (KeyboardInterrupt, OSError):
        keep = True
        raise
    finally:
        if not keep:
            shutil.rmtree(scratch.work, ignore_errors=True)
            shutil.rmtree(scratch.built, ignore_errors=True)
