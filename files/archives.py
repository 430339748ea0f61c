"""Reading the bytes of a file that may be gzip, bzip2, xz or zstd, whatever its name says."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError

MOST_EXPANSION = 500  # text shrinks 3 to 10 times
_ALWAYS_ALLOWED = 1 << 26  # bytes


def _open_zstd(raw: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(raw, "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


def _decompressor(path: Path) -> Callable[[Any], Any] | None:
    with path.open("rb") as file:
        start = file.read(10)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None)


def is_compressed(path: Path) -> bool:
    return _decompressor(path) is not None


class Unpacked(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self._path, decompressor = path, _decompressor(path)
        self._file = path.open("rb")
        self._archive = decompressor(self._file) if decompressor else None
        self._size = self._lines = 0

    @property
    def position(self) -> int:
        """How many of the stored bytes have been read."""
        return self._file.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._archive is None:
            return self._file.readinto(buffer)
        try:
            read = self._archive.read1 if isinstance(self._archive, io.BufferedIOBase) else self._archive.read
            block = read(len(buffer))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            cause = f"the archive is damaged or cut short ({error})"
            raise UserError(f"{self._path}, line {self._lines + 1}: {cause}. Download it again.") from None
        self._size, self._lines = self._size + len(block), self._lines + block.count(b"\n")
        if self._size > _ALWAYS_ALLOWED and self._size > MOST_EXPANSION * self.position:
            raise UserError(
                f"{self._path}, line {self._lines + 1}: the archive expands over {MOST_EXPANSION} times, as no "
                "ordinary text does. If you trust it, unpack it first."
            )
        buffer[: len(block)] = block
        return len(block)

    def close(self) -> None:
        if hasattr(self, "_file"):  # it is also called after opening failed
            self._file.close()
        super().close()


def open_bytes(path: Path) -> io.BufferedReader:
    return io.BufferedReader(Unpacked(path), 1 << 16)


def first_bytes(path: Path, count: int) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(count)


def expansion(path: Path) -> float:
    """Unpacked size over stored size, judged by the file's start."""
    if not is_compressed(path):
        return 1.0
    with Unpacked(path) as unpacked:
        size = 0
        while size < 1 << 22 and (block := unpacked.read(1 << 18)):
            size += len(block)
        return size / max(unpacked.position, 1)
