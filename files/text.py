"""Reading text files as people save them: compressed or not, in any encoding, with any line ends."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertforge.files.archives import open_bytes
from bertforge.files.encodings import check_encoding, detect_encoding
from bertforge.files.errors import UserError

UNDECODED = re.compile("[\udc80-\udcff]")  # how a byte that the encoding does not allow is read
LONGEST_RECORD = 1 << 26  # characters
TOO_LONG = f"the record is over the limit of {LONGEST_RECORD:,} characters. Split it."


def stored_position(stream: Any) -> int:
    """How far a stream from `TextFile.stream` has come in the file as it is stored."""
    return stream.buffer.raw.position


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str = "auto") -> "TextFile":
        if encoding != "auto":
            return cls(path, check_encoding(encoding))
        with open_bytes(path) as stream:
            return cls(path, detect_encoding(stream, path))

    @contextmanager
    def stream(self) -> Iterator[io.TextIOWrapper]:
        try:
            # Escaping bad bytes, rather than raising, lets the reader name the line that holds them.
            with io.TextIOWrapper(open_bytes(self.path), self.encoding, errors="surrogateescape") as stream:
                yield stream
        except UnicodeError as error:
            raise UserError(f"{self.path}: not valid {self.encoding} ({error}). Set encoding=...") from None

    def head(self, characters: int) -> str:
        with self.stream() as stream:
            return stream.read(characters).replace("\ufeff", "")

    def undecoded(self, text: str) -> str | None:
        """What to say of the first byte in `text` that the encoding does not allow."""
        if text.isascii() or not (bad := UNDECODED.search(text)):
            return None
        return f"byte 0x{ord(bad[0]) & 0xFF:02x} is not valid {self.encoding}. Mend the file, or set encoding=..."

    def lines(self) -> Iterator[tuple[int, str]]:
        """(number from 1, line without its end)"""
        with self.stream() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(LONGEST_RECORD), ""), 1):
                if problem := TOO_LONG if len(line) == LONGEST_RECORD else self.undecoded(line):
                    raise self.error(number, problem)
                yield number, line.lstrip("\ufeff").removesuffix("\n")  # joined files have a mark at each seam

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {message}")


def read_lines(path: Path) -> list[str]:
    """The lines of a small file, without their ends."""
    return [line for _, line in TextFile.open(path).lines()]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON ({error}). Restore the file from its source.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object. Restore the file from its source.")
    return value
