"""Reading text files as people save them: compressed or not, in any encoding, with any line ends."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from bertforge.files.encodings import check_encoding, detect_encoding
from bertforge.files.errors import UserError

_UNDECODED = re.compile("[\udc80-\udcff]")


def _open_zstd(path: Path) -> io.BufferedIOBase:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


def _decompressor(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(10)
    for magic, opener in (
        (rb"\x1f\x8b", gzip.open),
        (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
        (rb"\xfd7zXZ", lzma.open),
        (rb"\x28\xb5\x2f\xfd", _open_zstd),
    ):
        if re.match(magic, start):
            return opener
    return None


def is_compressed(path: Path) -> bool:
    return _decompressor(path) is not None


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    decompressor = _decompressor(path)
    try:
        with decompressor(path) if decompressor else path.open("rb") as stream:
            yield stream
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if not decompressor:
            raise
        raise UserError(f"{path}: the archive is damaged or cut short ({error}). Download it again.") from None


class _ByteRange(io.RawIOBase):
    def __init__(self, stream: io.BufferedIOBase, length: int) -> None:
        self._stream, self._left = stream, length

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        return count


@dataclass(frozen=True)
class TextFile:
    """A text file, or the bytes `start` to `stop` of an uncompressed one."""

    path: Path
    encoding: str
    start: int = 0
    stop: int | None = None

    @classmethod
    def open(cls, path: Path, encoding: str = "auto") -> "TextFile":
        if encoding != "auto":
            return cls(path, check_encoding(encoding))
        with open_bytes(path) as stream:
            return cls(path, detect_encoding(stream, path))

    @contextmanager
    def _stream(self) -> Iterator[io.TextIOWrapper]:
        with open_bytes(self.path) as stream:
            if self.stop is not None:
                stream.seek(self.start)
                stream = io.BufferedReader(_ByteRange(stream, self.stop - self.start))
            try:
                # Escaping bad bytes, rather than raising, lets `lines` name the line that holds them.
                yield io.TextIOWrapper(cast(Any, stream), self.encoding, errors="surrogateescape")
            except UnicodeError as error:
                raise UserError(f"{self.path}: not valid {self.encoding} ({error}). Set encoding=...") from None

    def head(self, characters: int) -> str:
        with self._stream() as stream:
            return stream.read(characters).lstrip("\ufeff")

    def lines(self, longest: int) -> Iterator[tuple[int, str]]:
        """(index, line with its "\\n"). A line over `longest` characters comes in parts with the same index."""
        with self._stream() as stream:
            index = 0
            while line := stream.readline(longest):
                if not line.isascii():
                    line = line.lstrip("\ufeff")  # joined files have a mark at each seam
                    if bad := _UNDECODED.search(line):
                        cause = f"byte 0x{ord(bad[0]) & 0xFF:02x} is not valid {self.encoding}"
                        raise self.error(index, f"{cause}. Mend the file, or set encoding=...")
                yield index, line
                index += line.endswith("\n")

    def error(self, index: int, message: str) -> UserError:
        """An error about a line from `lines`. Lines before the range are counted only now, when it matters."""
        with self.path.open("rb") as file:
            before = _ByteRange(file, self.start)
            while block := before.read(1 << 20):
                index += block.count(b"\n")
        return UserError(f"{self.path}, line {index + 1}: {message}")


def read_lines(path: Path) -> list[str]:
    """The lines of a small file, without their ends."""
    return [line.removesuffix("\n") for _, line in TextFile.open(path).lines(longest=-1)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON ({error}). Restore the file from its source.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object. Restore the file from its source.")
    return value
