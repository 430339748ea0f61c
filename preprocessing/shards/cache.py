"""A bounded folder of fetched record batches, which all the ranks and runs of a node share.

Nothing in it is trusted: a file is named after its content, and checked whenever it is read. So a killed run, a full
disk or a cleaner of temporary files costs only a download. Its locks are the kernel's, and end with their process.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from bertforge.files.errors import UserError

log = logging.getLogger(__name__)

SUFFIX = ".bertforge-batch"  # no other file is ever deleted
_BLOCK = 4096
_KEPT_SHARE = 0.75  # making room lists the whole folder, so it makes room for many files at once
_PATIENCE_SECONDS = 10  # with a process that holds a lock, and may be suspended


def cache_folder(given: str | None) -> Path:
    """The usual one is not in the home folder, which a cluster's nodes share over the network."""
    return Path(given).expanduser() if given else Path(tempfile.gettempdir(), f"bertforge-cache-{os.getuid()}")


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class BatchCache:
    """Holds at most `bound` bytes, and at most half of what its disk has room for. The least recently used go first."""

    def __init__(self, given: str | None, bound: int) -> None:
        self.folder, self._bound = cache_folder(given), bound
        # It is raised before a file is written, so whenever a process dies, it says too much rather than too little.
        self._ledger = self.folder / ".bertforge-bytes"
        self._has_warned = False
        remedy = "Set cache.folder to a folder of your own on the node's disk."
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if not given and self.folder.lstat().st_uid != os.getuid():
                raise UserError(f"the cache's folder {self.folder} belongs to another user. {remedy}")
            self.limit = bound
            with suppress(TimeoutError), self._lock("all"):
                self._ledger.write_text(str(self._make_room(0)))
        except (OSError, NotImplementedError) as error:  # the second is a file system without locks
            raise UserError(f"the cache's folder {self.folder} cannot be used ({error}). {remedy}") from None

    def _lock(self, name: str) -> FileLock:
        path = self.folder / ".bertforge-locks" / name
        return FileLock(path, _PATIENCE_SECONDS, poll_interval=0.005, fallback_to_soft=False, preserve_lock_file=True)

    def _make_room(self, size: int) -> int:
        """For `size` more bytes. Returns how many are held."""
        files = []
        for path in self.folder.glob(f"*{SUFFIX}"):
            with suppress(FileNotFoundError):
                files.append(((found := path.stat()).st_mtime_ns, _on_disk(found.st_size), path))
        held = sum(file[1] for file in files)
        self.limit = min(self._bound, (held + shutil.disk_usage(self.folder).free) // 2)
        if held + size > self.limit:
            for _, freed, path in sorted(files):
                if held + size <= _KEPT_SHARE * self.limit:
                    break
                path.unlink(missing_ok=True)
                held -= freed
        return held

    def _keep(self, path: Path, content: bytes) -> None:
        size = _on_disk(len(content))
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock("all"):
            try:
                held = int(self._ledger.read_text())
            except (FileNotFoundError, ValueError):
                held = self.limit
            if held + size > self.limit:
                held = self._make_room(size)
            if held + size <= self.limit:
                self._ledger.write_text(str(held + size))
                path.write_bytes(content)

    @contextmanager
    def _as_only_fetcher(self, name: str) -> Iterator[None]:
        with ExitStack() as held:
            with suppress(OSError):  # to fetch it twice does no harm
                held.enter_context(self._lock(name[:2]))
            yield

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{SUFFIX}"

    def touch(self, name: str) -> bool:
        """Marks the file as just used, and says whether it is there."""
        with suppress(OSError):
            os.utime(self._path(name))
            return True
        return False

    def _read(self, name: str, is_sound: Callable[[bytes], bool]) -> bytes | None:
        self.touch(name)
        with suppress(OSError):
            if is_sound(content := self._path(name).read_bytes()):
                return content
        return None

    def get(self, name: str, is_sound: Callable[[bytes], bool], fetch: Callable[[], bytes]) -> bytes:
        """`name` is a hash in hexadecimal. Of several processes that want it, one calls `fetch`."""
        if content := self._read(name, is_sound):
            return content
        with self._as_only_fetcher(name):
            if content := self._read(name, is_sound):
                return content
            content = fetch()
            try:
                self._keep(self._path(name), content)
            except OSError as error:
                if not self._has_warned:
                    log.warning("cannot write to the cache in %s (%s). Training goes on, slower", self.folder, error)
                self._has_warned = True
            return content
