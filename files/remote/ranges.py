"""An object in a store as a seekable file, which holds one block of it at a time."""

import io
from typing import Any

from bertforge.files.errors import StoreError
from bertforge.files.remote.clients import store_of
from bertforge.files.remote.store import changed, missing
from bertforge.files.remote.urls import Url

# Blocks double while reading goes straight on, so a look at a header costs little and a long read few requests.
FIRST_BLOCK, LARGEST_BLOCK = 1 << 18, 1 << 24


class RemoteFile(io.RawIOBase):
    """Closing it raises a fault of the store again, in case a parser took that for the file's end or for damage."""

    _fault: StoreError | None = None

    def __init__(self, url: Url) -> None:
        if not (found := url if url.size is not None else store_of(url).stat(url)):
            store_of(url).names(url)  # which tells a missing bucket from a missing object
            raise missing(url)
        self._url, self._size, self.name = found, found.size or 0, str(url)
        self._position, self._block, self._block_start = 0, b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"{self._url}: cannot seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._block_start < len(self._block):
            self._fetch(len(buffer))
        found = memoryview(self._block)[self._position - self._block_start :][: len(buffer)]
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)

    def _fetch(self, wanted: int) -> None:
        goes_on = 0 <= self._position - self._block_start < 2 * len(self._block)
        count = min(max(wanted, FIRST_BLOCK, 2 * len(self._block) * goes_on), LARGEST_BLOCK)
        start, stop = self._position, min(self._position + count, self._size)
        self._block = b""
        if self._fault:
            raise self._fault
        try:
            block = store_of(self._url).read(self._url, start, stop)
            if len(block) != stop - start:
                raise changed(self._url)
        except StoreError as fault:
            self._fault = fault
            raise
        self._block, self._block_start = block, start

    def close(self) -> None:
        fault, self._fault, self._block = self._fault, None, b""
        super().close()
        if fault:
            raise fault
