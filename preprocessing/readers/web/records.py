"""The records of a WARC file, each checked to end where it says."""

import io
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from bertforge.files.archives import Readable, Unpacked

OPENING = r"WARC/\d\.\d+ *\r*\n[\w-]+:"
_CUT_SHORT = "it is cut short. Download the file again."
_OVERRUN = "it does not end where its Content-Length says. Download the file again, and do not save it from an editor."
_BLOCK = 1 << 16
_REMEMBERED = 1 << 19  # bytes; more than the library reads ahead
_COMPARED = 1024


class Record(NamedTuple):
    kind: str | None  # None for what lies before the first record
    body: bytes = b""  # up to the caller's limit
    length: int = 0
    id: str = ""
    url: str = ""
    content_type: str = ""
    is_truncated: bool = False  # by the crawler
    problem: str | None = None
    position: int = 0  # how far reading has come in the stored file


class _Remembering(io.RawIOBase):
    """The library passes silently over what lies between records. What it has just read shows where one ends."""

    def __init__(self, unpacked: Unpacked) -> None:
        self._unpacked = unpacked
        self._blocks: deque[tuple[int, bytes]] = deque()  # each with its offset

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._unpacked.size

    def read(self, count: int = -1) -> bytes:
        offset = self.tell()
        block = self._unpacked.read(min(count, _BLOCK) if count >= 0 else _BLOCK)
        self._blocks.append((offset, block))
        while self._blocks[0][0] < offset - _REMEMBERED:
            self._blocks.popleft()
        return block

    def before(self, end: int) -> bytes:
        start = end - _COMPARED
        return b"".join(block[max(start - at, 0) : end - at] for at, block in self._blocks if at < end)


def _checked(record: Record, ending: bytes, before_next: bytes) -> Record:
    is_exact = before_next.rstrip().endswith(ending.rstrip()[-32:]) if record.kind else not before_next.strip()
    return record if is_exact or record.problem else record._replace(problem=_OVERRUN)


def _read(found: Any, longest: int) -> tuple[Record, bytes]:
    """With the last bytes of its body, which may be too long to hold."""
    headers, body = found.headers, found.reader.read(min(found.content_length, longest))
    size, ending = len(body), body[-_COMPARED:]
    while size < found.content_length and (block := found.reader.read(_BLOCK)):
        size, ending = size + len(block), (ending + block)[-_COMPARED:]
    kind = headers.get("WARC-Type")
    is_whole = size == found.content_length and kind and "Content-Length" in headers
    id, url = (headers.get(name, "").strip("<> ") for name in ("WARC-Record-ID", "WARC-Target-URI"))
    facts = id, url, headers.get("Content-Type", ""), "WARC-Truncated" in headers
    return Record(kind, body, found.content_length, *facts, None if is_whole else _CUT_SHORT), ending


def read_records(path: Readable, longest: int) -> Iterator[Record]:
    """The first is what lies before the file's first record. Of a body, `longest` bytes are kept."""
    from fastwarc.warc import ArchiveIterator

    with Unpacked(path) as unpacked:
        unpacked.has_lines = False
        stream, last, ending = _Remembering(unpacked), Record(None), b""
        for found in ArchiveIterator(stream, parse_http=False, quirks_mode=True, stream_detect=False):
            yield _checked(last, ending, stream.before(found.stream_pos))
            last, ending = _read(found, longest)
            last = last._replace(position=unpacked.position)
        while stream.read():
            pass
        yield _checked(last, ending, stream.before(stream.tell()))
