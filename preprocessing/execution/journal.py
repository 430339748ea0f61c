"""A stage's record of its finished work items, from which a killed job goes on.

On a disk, each worker appends to a file of its own: that needs no lock, and takes few files from a cluster's quota.
A store cannot append, so there each item is committed by a marker of its own, written after all else that it writes.
"""

import os
import pickle
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bertforge.files import stores
from bertforge.files.errors import ResumableError
from bertforge.files.processes import process_name
from bertforge.files.stores import Location
from bertforge.preprocessing.corpus.work_items import Key, Task
from bertforge.preprocessing.pickles import load_plain

FORMAT_VERSION = 5  # records are pickles, so raise it whenever a class in them is moved or changed
_HEADER = struct.Struct("<QI")  # length, CRC-32
_COMPLETE, _FAILED, _MARKER = "complete", "failed", ".done"
_SECONDS_FOR_FILES_TO_SHOW = 70  # NFS caches a folder's listing for up to a minute
_READERS = 16


def _name_of(key: Key) -> str:
    return "-".join(map(str, key))


class Journal:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._read_to: dict[str, int] = {}
        self.results: dict[Key, Any] = {}
        self.size = 0  # of the finished tasks

    def begin(self) -> None:
        """Keeps what an earlier start finished, and forgets its failures."""
        stores.remove_tree(self.folder / _FAILED)
        stores.make_folder(self.folder / _FAILED)
        self.refresh()

    def add(self, task: Task, result: Any) -> None:
        content = pickle.dumps((task.key, task.size, result))
        if not isinstance(self.folder, Path):
            stores.write_bytes(self.folder / f"{_name_of(task.key)}{_MARKER}", content)
            return
        with (self.folder / f"{process_name()}.journal").open("ab") as file:
            file.write(_HEADER.pack(len(content), zlib.crc32(content)) + content)
            file.flush()
            os.fsync(file.fileno())

    def keep(self, result: Any) -> None:
        """As the one result of a stage that has no tasks."""
        self.begin()
        self.add(Task((0,), 0, None), result)
        self.refresh()
        self.mark_complete()

    def add_failure(self, task: Task, error: Exception) -> None:
        stores.write_bytes(self.folder / _FAILED / _name_of(task.key), pickle.dumps(error))

    def first_failure(self) -> Key | None:
        names = [name for name in stores.names_in(self.folder / _FAILED) if not name.startswith(".")]
        return min((tuple(map(int, name.split("-"))) for name in names), default=None)

    def _appended(self, folder: Path) -> Iterator[bytes]:
        for path in folder.glob("*.journal"):
            with path.open("rb") as file:
                file.seek(self._read_to.get(path.name, 0))
                while len(header := file.read(_HEADER.size)) == _HEADER.size:
                    length, checksum = _HEADER.unpack(header)
                    is_plausible = 0 < length <= os.fstat(file.fileno()).st_size
                    if not is_plausible or zlib.crc32(content := file.read(length)) != checksum:
                        break  # it is still being written, or its writer died
                    self._read_to[path.name] = file.tell()
                    yield content

    def _markers(self) -> Iterator[bytes]:
        names = [name for name in stores.names_in(self.folder) if name.endswith(_MARKER) and name not in self._read_to]
        with ThreadPoolExecutor(_READERS) as readers:
            contents = readers.map(stores.read_bytes, [self.folder / name for name in names])
            for name, content in zip(names, contents, strict=True):
                self._read_to[name] = len(content)
                yield content

    def refresh(self) -> None:
        """Reads what the workers have added since the last time."""
        for content in self._appended(self.folder) if isinstance(self.folder, Path) else self._markers():
            key, size, result = load_plain(content, self.folder)
            if key not in self.results:
                self.size += size
            self.results[key] = result

    def wait_for(self, keys: Iterable[Key]) -> None:
        """Of tasks that have ended. Raises the first one's error, if any failed."""
        keys = list(keys)
        for _ in range(_SECONDS_FOR_FILES_TO_SHOW):
            self.refresh()
            if all(key in self.results for key in keys):
                return
            if (failed := self.first_failure()) is not None:
                path = self.folder / _FAILED / _name_of(failed)
                raise load_plain(stores.read_bytes(path), path)
            time.sleep(1)
        raise ResumableError(
            f"the workers' results are not in {self.folder}. Put out and scratch where all nodes see them."
        )

    def is_complete(self) -> bool:
        return stores.exists(self.folder / _COMPLETE)

    def mark_complete(self) -> None:
        stores.write_bytes(self.folder / _COMPLETE, str(len(self.results)).encode())

    def in_order(self) -> list[Any]:
        """The results of a complete stage, by their tasks' keys."""
        count = int(stores.read_bytes(self.folder / _COMPLETE))
        for _ in range(_SECONDS_FOR_FILES_TO_SHOW):
            if len(self.results) < count:
                self.refresh()
            if len(self.results) == count:
                return [self.results[key] for key in sorted(self.results)]
            time.sleep(1)
        raise ResumableError(f"some of the job's results are gone from {self.folder}. Delete that folder.")
