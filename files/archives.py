"""Reading the bytes of a file that may be gzip, bzip2, xz or zstd."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError

MOST_EXPANSION = 500  # text shrinks 3 to 10 times
_ALWAYS_ALLOWED = 1 << 26  # bytes


class Unpacked(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        from xopen import xopen

        # Opened with no name, so that xopen goes by the content. Only pzstd's files are not known by that.
        self._file = path.open("rb")
        self._file.raw.name = ""  # type: ignore[attr-defined]
        self._stream: Any = xopen(self._file, "rb", threads=0, format="zst" if path.suffix == ".zst" else None)
        self.is_compressed = self._stream is not self._file
        self._path, self._lines, self.size = path, 0, 0

    @property
    def position(self) -> int:
        """How many of the stored bytes have been read."""
        return self._file.tell()

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def readinto(self, buffer: Any) -> int:
        if not self.is_compressed:
            self.size += (count := self._file.readinto(buffer))
            return count
        place = f"{self._path}, line {self._lines + 1}"
        try:
            block = self._stream.read1(len(buffer))
        except Exception as error:  # each decompressor has its own kinds
            raise UserError(f"{place}: the archive is damaged or cut short ({error}). Download it again.") from None
        self.size += len(block)
        self._lines += block.count(b"\n")
        if self.size > max(_ALWAYS_ALLOWED, MOST_EXPANSION * self.position):
            cause = f"the archive expands over {MOST_EXPANSION} times, as no ordinary text does"
            raise UserError(f"{place}: {cause}. If you trust it, unpack it first.")
        buffer[: len(block)] = block
        return len(block)

    def blocks(self) -> Iterator[bytes]:
        return iter(lambda: self.read(1 << 16), b"")

    def start(self, count: int) -> bytes:
        """The first bytes, as far as they are sound. Damage is for whoever reads the whole file to report."""
        found = bytearray()
        with suppress(UserError):
            while len(found) < count and (block := self.read(min(count - len(found), 1 << 16))):
                found += block
        return bytes(found)

    def close(self) -> None:
        if hasattr(self, "_file"):  # it is also called after opening failed
            self._file.close()
        super().close()


def first_bytes(path: Path, count: int) -> bytes:
    with Unpacked(path) as unpacked:
        return unpacked.start(count)
