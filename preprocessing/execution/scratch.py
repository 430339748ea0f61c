"""A job's temporary folders: kept when the job is cut short, so that it can resume, and removed otherwise."""

import hashlib
import json
import logging
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertforge.files import outputs, stores
from bertforge.files.errors import ResumableError, UserError
from bertforge.files.stores import Location

log = logging.getLogger(__name__)

_RECORD = "job.json"


@dataclass(frozen=True)
class Scratch:
    built: Location  # inside out, so that on a disk a rename publishes what it holds
    work: Location
    workers: int  # of the job's first start, for which its work was divided
    identity: str
    is_resumed: bool

    def is_ours(self) -> bool:
        """No longer, once the job has ended or another has started in the same `out`."""
        return _record(self.built).get("identity") == self.identity

    def forget(self) -> None:
        """From here on the files cannot be resumed from. The next start can still find and remove them."""
        stores.write_bytes(self.built / _RECORD, json.dumps({"work": str(self.work)}).encode())

    def remove(self) -> None:
        stores.remove_tree(self.work)
        stores.remove_tree(self.built)


def _record(built: Location) -> dict[str, Any]:
    with suppress(ValueError):
        if stores.exists(built / _RECORD) and isinstance(found := json.loads(stores.read_bytes(built / _RECORD)), dict):
            return found
    return {}


def _absolute(path: Location) -> Location:
    return path.absolute() if isinstance(path, Path) else path


def _work_name(out: Location) -> str:
    return f".bertforge-{hashlib.sha256(os.fsencode(str(stores.canonical(out)))).hexdigest()[:12]}"


def _is_usable(folder: Location) -> bool:
    """On a disk the folder holds a TLS key, and scratch space is often shared."""
    if not isinstance(folder, Path):
        return bool(stores.names_in(folder))
    with suppress(FileNotFoundError):
        return folder.lstat().st_uid == os.getuid() and not folder.is_symlink() and not folder.stat().st_mode & 0o022
    return False


def was_interrupted(out: Location) -> bool:
    return outputs.PARTIAL in stores.names_in(out)


def open_scratch(out: Location, place: str | None, identity: str, workers: int) -> Scratch:
    """`place` is the `scratch` setting. An earlier start's files are taken over only if it had the same `identity`."""
    built = _absolute(out) / outputs.PARTIAL
    work = (_absolute(stores.locate(place, "scratch")) if place else built) / _work_name(out)
    stored = _record(built)
    if stored.get("identity") == identity and stored.get("work") == str(work) and _is_usable(work):
        return Scratch(built, work, stored["workers"], identity, is_resumed=True)
    if "identity" in stored:
        log.info("starting afresh: the unfinished job in %s had other settings or files, or an older Bertforge", out)
    if (earlier := str(stored.get("work"))).endswith(f"/{work.name}"):  # this job's, under another scratch
        with suppress(UserError):  # which may be out of reach by now
            stores.remove_tree(stores.locate(earlier, "scratch"))
    stores.remove_tree(work)
    if isinstance(built, Path):  # in a store, the record must stay to mark the files beside it as a job's
        stores.remove_tree(built)
    stores.make_folder(built)
    if isinstance(work, Path):
        work.parent.mkdir(parents=True, exist_ok=True)
        work.mkdir(0o700)
    record = {"identity": identity, "work": str(work), "workers": workers}
    stores.write_bytes(built / _RECORD, json.dumps(record).encode())
    return Scratch(built, work, workers, identity, is_resumed=False)


@contextmanager
def kept_if_resumable(remove: Callable[[], None]) -> Iterator[None]:
    """Calls `remove` if the job fails in a way that another start would not mend."""
    try:
        yield
    except ResumableError as error:
        raise ResumableError(f"{str(error).removesuffix('.')}. The same command resumes the job.") from None
    except (KeyboardInterrupt, OSError):
        raise
    except BaseException:
        remove()
        raise


@contextmanager
def temporary_folder(parent: Location, prefix: str) -> Iterator[Location]:
    if isinstance(parent, Path):
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=parent.absolute()) as name:
            yield Path(name)
        return
    folder = parent / f"{prefix}{secrets.token_hex(6)}"
    try:
        yield folder
    finally:
        stores.remove_tree(folder)
