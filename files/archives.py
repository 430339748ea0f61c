"""Reading the bytes of a file, wherever it lies, and whether or not it is gzip, bzip2, xz or zstd."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from bertforge.files import stores
from bertforge.files.errors import ResumableError, UserError
from bertforge.files.stores import Location

MOST_EXPANSION = 500  # text shrinks 3 to 10 times
_ALWAYS_ALLOWED = 1 << 26  # bytes
_HEAD = 1 << 22  # bytes; more than any reader judges a file by
_BLOCK = 1 << 16
_MAGIC = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")


class OpenFile:
    """A file, or a member of an archive, that is opened once and can be read from its start again and again.

    Its first bytes are kept, so that a store sends them once. An archive cannot go back, so the rest of a member is
    kept too, in a temporary file with no name, until its reader sets `is_read_once`.
    """

    def __init__(self, name: str, stream: Any, location: Location | None = None, scratch: Path | None = None) -> None:
        self._name, self._stream, self.location, self.scratch = name, stream, location, scratch
        self.suffixes = [f".{part}" for part in name.rpartition(", member ")[2].rpartition("/")[2].split(".")[1:]]
        self.is_read_once = self.has_overgrown = False
        self._outermost: OpenFile | None = None
        self.fault: UserError | None = None  # of the store, or of the archive that holds it
        self.reached = 0  # how far it has been read
        self.unpacked = 0  # the bytes that it has unpacked to
        self._head, self._grown = bytearray(), 0
        self.position = 0  # of the stream
        self._rest: Any = None

    def __str__(self) -> str:
        return self._name

    @property
    def size(self) -> int:
        if self.location is not None:
            self.position = self._noting_faults(self._stream.seek, 0, io.SEEK_END)
            return self.position
        while self.read_at(self.reached, _BLOCK):
            pass
        return self.reached

    def _noting_faults(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Libraries turn what is raised under them into errors of their own, so the cause is kept here."""
        if self.fault:
            raise self.fault
        try:
            return call(*arguments)
        except UserError as error:
            self.fault = error
            raise

    def _fetch(self, start: int, count: int) -> bytes:
        if start != self.position:
            self._stream.seek(start)
        block = self._stream.read(count)
        self.position = start + len(block)
        self.reached = max(self.reached, self.position)
        if start == len(self._head) < _HEAD:
            self._head += block
        elif self.location is None and not self.is_read_once:
            self._rest = self._rest or tempfile.TemporaryFile(dir=self.scratch)  # noqa: SIM115
            self._rest.seek(0, io.SEEK_END)
            self._rest.write(block)
        return block

    def read_at(self, start: int, count: int) -> bytes:
        """Up to `count` bytes, and none only at the end."""
        while self.location is None and self.position < start:
            if not self._noting_faults(self._fetch, self.position, _BLOCK):
                return b""
        if start < len(self._head):
            return bytes(self._head[start : start + count])
        if self.location is None and start < self.position:
            self._rest.seek(start - len(self._head))
            return self._rest.read(count)
        return self._noting_faults(self._fetch, start, count)

    def whole(self, most: int) -> bytes | None:
        """None if it has more bytes than that."""
        content = b""
        while len(content) <= most and (block := self.read_at(len(content), most + 1 - len(content))):
            content += block
        return content if len(content) <= most else None

    def member(self, name: str, stream: Any) -> "OpenFile":
        member = OpenFile(name, stream, scratch=self.scratch)
        member._outermost = self._outermost or self
        return member

    def _range_at(self, start: int, count: int, size: int) -> bytes:
        stop = min(start + count, size)
        return self._noting_faults(stores.read_range, self.location, start, stop) if start < stop else b""

    def reader(self, by_ranges: bool = False) -> io.BufferedReader:
        """With a position of its own. `by_ranges` is for a reader that jumps, for which a store must not read ahead."""
        if by_ranges and self.is_remote:
            return io.BufferedReader(_Cursor(self, partial(self._range_at, size=self.size)), 4 * _BLOCK)
        return io.BufferedReader(_Cursor(self, self.read_at), _BLOCK)

    @property
    def is_remote(self) -> bool:
        return self.location is not None and stores.is_remote(self.location)

    def unpacks_to(self, size: int, place: str) -> None:
        """Holds a file and all that is packed inside it to one limit."""
        outermost = self._outermost or self
        outermost._grown += max(size - self.unpacked, 0)
        self.unpacked = max(size, self.unpacked)
        if outermost.has_overgrown or outermost._grown > max(_ALWAYS_ALLOWED, MOST_EXPANSION * outermost.reached):
            cause = f"the archive expands over {MOST_EXPANSION} times, as no ordinary text does"
            outermost.has_overgrown = True
            raise UserError(f"{place}: {cause}. If you trust it, unpack it first.")

    def close(self) -> None:
        if self._rest:
            self._rest.close()


class _Cursor(io.RawIOBase):
    def __init__(self, file: OpenFile, read_at: Callable[[int, int], bytes]) -> None:
        self._file, self._read_at, self._at = file, read_at, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = self._file.size if whence == io.SEEK_END else self._at if whence == io.SEEK_CUR else 0
        if origin + offset < 0:
            raise OSError("it points before its own start")
        self._at = origin + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        block = self._read_at(self._at, len(buffer))
        buffer[: len(block)] = block
        self._at += len(block)
        return len(block)


Readable: TypeAlias = Location | OpenFile


@contextmanager
def opened(path: Readable, scratch: Location | None = None) -> Iterator[OpenFile]:
    """Temporary files go to `scratch` if that is local, and else to the system's folder for them."""
    if isinstance(path, OpenFile):
        yield path
    else:
        with stores.open_to_read(path) as stream:
            yield OpenFile(str(path), stream, path, scratch if isinstance(scratch, Path) else None)


def is_compressed(start: bytes) -> bool:
    return start.startswith(_MAGIC)


class Unpacked(io.RawIOBase):
    def __init__(self, path: Readable) -> None:
        self._closing = ExitStack()
        self._file = self._closing.enter_context(opened(path))
        self._lines = self.size = 0
        is_zstd = self._file.suffixes[-1:] == [".zst"]  # only pzstd's files are not known by their content
        self.is_compressed = is_zstd or is_compressed(self._file.read_at(0, _BLOCK))
        if self.is_compressed:
            from xopen import xopen

            self._stored = self._file.reader()
            self._stream: Any = xopen(self._stored, "rb", threads=0, format="zst" if is_zstd else None)
            self.is_compressed = self._stream is not self._stored
        self.has_lines = True  # by which damage is placed

    @property
    def position(self) -> int:
        """How many of the stored bytes have been read."""
        return self._stored.tell() if self.is_compressed else self.size

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def _unpack(self, count: int) -> bytes:
        place = f"{self._file}, line {self._lines + 1}" if self.has_lines else str(self._file)
        try:
            block = self._stream.read1(count)
        except UserError:
            raise
        except Exception as error:  # each decompressor has its own kinds
            raise UserError(f"{place}: the archive is damaged or cut short ({error}). Download it again.") from None
        self._lines += block.count(b"\n") if self.has_lines else 0
        self._file.unpacks_to(self.size + len(block), place)
        return block

    def read(self, count: int = -1) -> bytes:
        if count < 0:
            return self.readall()
        block = self._unpack(count) if self.is_compressed else self._file.read_at(self.size, count)
        self.size += len(block)
        return block

    def readinto(self, buffer: Any) -> int:
        block = self.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)

    def blocks(self) -> Iterator[bytes]:
        return iter(lambda: self.read(_BLOCK), b"")

    def start(self, count: int, is_strict: bool = False) -> bytes:
        """The first bytes, as far as they are sound. Damage is for whoever reads the whole file to report."""
        found = bytearray()
        try:
            while len(found) < count and (block := self.read(min(count - len(found), _BLOCK))):
                found += block
        except UserError as error:
            if is_strict or isinstance(error, ResumableError):
                raise
        return bytes(found)

    def close(self) -> None:
        self._closing.close()
        super().close()


def first_bytes(path: Readable, count: int, is_strict: bool = False) -> bytes:
    with Unpacked(path) as unpacked:
        return unpacked.start(count, is_strict)
