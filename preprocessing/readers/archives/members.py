"""The members of a zip or tar archive, in the order in which they are stored. None is written to disk by its name."""

import bz2
import copy
import itertools
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from bertforge.files.archives import OpenFile, Unpacked
from bertforge.files.errors import ResumableError, UserError
from bertforge.files.text import BinaryFileError

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 1 << 16  # bytes, of a tar member's long name or attributes
_ZIP_HEADER = 30  # bytes, at least
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_MARKS_OF_A_DOCUMENT = {"[Content_Types].xml", "mimetype", "META-INF/container.xml", "META-INF/MANIFEST.MF"}


class Member(NamedTuple):
    name: str  # with forward slashes, and none at its start
    size: int
    read: Callable[[int], bytes] | None  # None for a link or a device. It raises a UserError if the member is damaged


def archive_kind(start: bytes) -> str | None:
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return "zip"
    if b"\0" in start[:_BLOCK]:
        with suppress(tarfile.HeaderError):
            tarfile.TarInfo.frombuf(start[:_BLOCK], "utf-8", "replace")
            return "tar"
    return None


def _plain(name: str) -> str:
    name = re.sub(r"^(\.{0,2}/)+", "", name.replace("\\", "/"))[-1000:]
    return name if name.isprintable() else name.encode("unicode_escape").decode()


def place_of(archive: object, name: str) -> str:
    return f"{archive}, member {name}"


def _damaged(place: object, cause: object) -> UserError:
    return UserError(f"{place}: the archive is damaged or cut short ({str(cause)[:200]}). Download it again.")


class _Forward:
    """The stream, as `tarfile` needs it. Its own mode for streams copies every block, and has no limit on headers."""

    def __init__(self, unpacked: Unpacked) -> None:
        self._unpacked, self._held, self._at = unpacked, b"", 0
        self.last = b""  # what was last read

    def tell(self) -> int:
        return self._unpacked.size - len(self._held) + self._at

    def take(self, count: int) -> bytes:
        """Up to `count` bytes, and none only at the end."""
        if self._at == len(self._held):
            self._held, self._at = self._unpacked.read(1 << 16), 0
        block = self._held[self._at : self._at + count]
        self._at += len(block)
        return block

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _LONGEST_HEADER:
            raise tarfile.ReadError("a header is too long")
        self.last = self.take(count)
        while len(self.last) < count and (more := self.take(count - len(self.last))):
            self.last += more
        return self.last

    def seek(self, offset: int) -> None:
        if offset < self.tell():
            raise tarfile.ReadError("a member has a wrong size")
        while offset > self.tell() and self.take(offset - self.tell()):
            pass

    def goes_on(self) -> bool:
        """After the zeros that end an archive: another may be joined to it, and a checksum is yet to be checked."""
        while block := self.take(1 << 16):
            if rest := block.lstrip(b"\0"):
                self._at -= len(rest)
                return True
        return False


def _read_tar(stream: _Forward, end: int, place: str, count: int) -> bytes:
    count = min(count, end - stream.tell())
    try:
        block = stream.take(count) if count > 0 else b""
    except UserError as error:
        if isinstance(error, ResumableError):
            raise
        raise UserError(place + str(error).removeprefix(place.rpartition(", member ")[0])) from None
    if count > 0 and not block:
        raise _damaged(place, "it ends within this member")
    return block


def tar_members(file: OpenFile) -> Iterator[Member]:
    with Unpacked(file) as unpacked:
        unpacked.has_lines = False
        stream, place = _Forward(unpacked), str(file)
        try:
            while stream.goes_on():
                archive: Any = tarfile.TarFile(fileobj=stream, encoding="utf-8")  # type: ignore[arg-type]
                while info := archive.next():
                    archive.members.clear()  # or it would remember them all
                    if not info.isdir():
                        name, end = _plain(info.name), info.offset_data + info.size
                        read = partial(_read_tar, stream, end, place_of(file, name))
                        yield Member(name, info.size, read if info.isfile() and not info.issparse() else None)
                        place = f"{file}, after member {name}"
                if stream.last != bytes(_BLOCK):  # the library takes a bad header for the end
                    raise tarfile.ReadError("a header is wrong or missing")
        except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
            raise _damaged(place, error) from None


class _ZipReader:
    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, file: OpenFile, place: str) -> None:
        self._archive, self._info, self._file, self._place = archive, info, file, place
        self._stream: Any = None

    def _open(self) -> Any:
        info = copy.copy(self._info)
        if info.compress_type != zipfile.ZIP_BZIP2:
            return self._archive.open(info)
        # The library would unpack each read of it at once, to a million times its size. bzip2 has its own checksum.
        info.compress_type, info.file_size = zipfile.ZIP_STORED, info.compress_size
        del info.CRC
        return bz2.open(self._archive.open(info))

    def __call__(self, count: int) -> bytes:
        if self._info.flag_bits & 1:
            raise UserError(f"{self._place}: it is encrypted. Unpack the archive with its password first.")
        if (method := self._info.compress_type) not in _METHODS:
            raise UserError(f"{self._place}: its compression (method {method}) is not known. Unpack the archive first.")
        try:
            self._stream = self._stream or self._open()
            block = self._stream.read1(min(count, 4096) if method == zipfile.ZIP_LZMA else count)
        except UserError:
            raise
        except Exception as error:  # each decompressor has its own kinds
            raise _damaged(self._place, error) from None
        self._file.unpacks_to(self._file.unpacked + len(block), self._place)
        return block


def _listed(file: OpenFile) -> tuple[zipfile.ZipFile, list[zipfile.ZipInfo]]:
    try:
        archive = zipfile.ZipFile(file.reader())
    except UserError:
        raise
    except Exception as error:
        raise _damaged(file, f"its list of members cannot be read: {error}") from None
    if _MARKS_OF_A_DOCUMENT.intersection(archive.namelist()):
        raise BinaryFileError(
            f"{file}: this is a binary file, such as an Office document or an e-book, and not text. "
            "Save it as CSV or plain text, or leave it out."
        )
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    for info, following in itertools.pairwise(infos):
        if info.header_offset + _ZIP_HEADER + info.compress_size > following.header_offset:
            raise _damaged(place_of(file, _plain(following.filename)), "it overlaps the member before it")
    return archive, infos


def zip_members(file: OpenFile) -> Iterator[Member]:
    with Unpacked(file) as unpacked, closing(file.member(str(file), unpacked)) as copied:
        source = copied if unpacked.is_compressed else file  # a zip's list is at its end
        archive, infos = _listed(source)
        for info in infos:
            if not (name := _plain(info.filename)).endswith("/") and name:
                is_file = stat.S_IFMT(info.external_attr >> 16) not in (stat.S_IFLNK, stat.S_IFCHR, stat.S_IFBLK)
                read = _ZipReader(archive, info, source, place_of(file, name)) if is_file else None
                yield Member(name, info.file_size, read)
