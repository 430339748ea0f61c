"""Shards in a store, fetched a record batch at a time. A run takes its rows from all shards at once, a block from
each, so whole shards would have to be fetched hundreds of times, or all be kept."""

import hashlib
import threading
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

from bertforge.files import stores
from bertforge.files.errors import StoreError, UserError
from bertforge.files.stores import Location
from bertforge.preprocessing.shards.cache import BatchCache
from bertforge.preprocessing.shards.split import BAD_CHECKSUM, ShardEntry, Split

FETCHERS = 8  # requests at a time, since each mostly waits
THREAD_NAME = "fetcher"
_TRIES = 2  # the damage may have happened on the way
_REMEDY = "Put the original back, or set data= to a copy of the same shards."

Result = TypeVar("Result")


class RemoteSplit(Split):
    """Only what the manifest lists is ever used, whatever becomes of the store's files after it was read."""

    cache: BatchCache | None = None
    patience: float | None = None  # seconds for a record batch, with all its retries

    def __init__(self, folder: Location, entries: list[ShardEntry], row_schema: pa.Schema) -> None:
        super().__init__(folder, entries, row_schema)
        self._shard_checksums = [entry.sha256 for entry in entries for _ in entry.batches]

    def _file_sizes(self) -> dict[str, int]:
        """From a listing, since a request for each of many thousand shards would take minutes."""
        names = {entry.file.rpartition("/")[0] for entry in self.entries}
        return {
            f"{name}/{file}": size for name in names for file, size in stores.files_under(self._folder / name).items()
        }

    def _is_sound(self, index: int, content: bytes) -> bool:
        _, (_, size, checksum) = self._batches[index]
        return len(content) == size and zlib.crc32(content) == checksum

    def _request(self, path: Location, start: int, stop: int) -> bytes:
        answer: Future[bytes] = Future()

        def ask() -> None:
            try:
                answer.set_result(stores.read_range(path, start, stop))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, name=THREAD_NAME, daemon=True).start()  # a request cannot be cut short, only left
        try:
            return answer.result(self.patience)
        except FileNotFoundError:
            raise UserError(f"{path}: the manifest lists this shard, but it is missing. {_REMEDY}") from None
        except TimeoutError:
            remedy = "Check the network and the endpoint. If it is only slow, raise hang_seconds."
            raise StoreError(f"{path}: the store has sent no rows for {self.patience:.3g} s. {remedy}") from None

    def _fetch(self, index: int) -> bytes:
        path, (offset, size, _) = self._batches[index]
        for _ in range(_TRIES):
            if self._is_sound(index, content := self._request(path, offset, offset + size)):
                return content
        raise UserError(f"{path}: {BAD_CHECKSUM}. It is damaged, or was replaced after the job began. {_REMEDY}")

    def _name_in_cache(self, index: int) -> str:
        return hashlib.sha256(f"{self._shard_checksums[index]} {self._batches[index][1]}".encode()).hexdigest()[:32]

    def _read_bytes(self, index: int) -> bytes:
        if not self.cache:
            return self._fetch(index)
        name = self._name_in_cache(index)
        return self.cache.get(name, lambda content: self._is_sound(index, content), lambda: self._fetch(index))

    def prefetch(self, index: int) -> None:
        if self.cache and not self.cache.touch(self._name_in_cache(index)):
            self._read_bytes(index)

    def _each(self, read: Callable[[int], Result], indexes: list[int]) -> Iterable[Result]:
        if len(indexes) < 2:
            return map(read, indexes)
        with ThreadPoolExecutor(FETCHERS) as fetchers:
            return list(fetchers.map(read, indexes))
