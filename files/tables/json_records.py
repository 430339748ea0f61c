"""Records from JSON lines, and from JSON documents of any size that hold a list of them."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from bertforge.files.tables.records import Record
from bertforge.files.text import LONGEST_RECORD, TOO_LONG, TextFile, stored_position

_DECODER = json.JSONDecoder(strict=False)
_TOO_DEEP = "the record is nested too deeply. Remove it."
_SPACE = re.compile(r"[\s\ufeff]*")
# An object whose content is a list of objects: its first value, or one with a name such as "data" after a few facts.
_FACTS = r'(?:\s*"[^"]*"\s*:\s*(?:"[^"]{0,200}"|[\w.+-]+)\s*,)*'
_CONTENT_NAMES = "data|records|items|rows|documents|articles|examples|results"
_WRAPPER = re.compile(rf'\{{(?:\s*"[^"]*"|{_FACTS}\s*"(?:{_CONTENT_NAMES})")\s*:\s*(?=\[\s*\{{)')
_KEYED = re.compile(r'\{\s*"[^"]*"\s*:\s*\{')  # {"0": {...}, "1": {...}}


def _invalid(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"


def detect_json(sample: str) -> str | None:
    """The format, jsonl or json; None for anything else."""
    lines = [line.strip() for line in sample.split("\n", 50)[:50] if line.strip()][:5]
    if not lines:
        return None
    # Look past the first line, so that a broken or foreign one gets an error and not a change of format.
    if sum(bool(re.match(r"""\{\s*["']""", line)) for line in lines) >= 2 and lines[0][0] != "[":
        return "jsonl"
    start = sample.lstrip()
    if re.match(r'\[\s*(\{\s*"|"(?:[^"\\\n]|\\.)*+"\s*[,\]])|\{\s*\n\s*"', start):
        return "json"
    if len(lines) == 1 and (_WRAPPER.match(start) or re.match(r'\{\s*"\d+"\s*:\s*\{', start)):
        return "json"
    return "jsonl" if re.match(r'\{\s*"', start) else None


def parse_json_line(number: int, line: str) -> Record:
    try:
        value = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        return Record(number, {}, f"{_invalid(error)}. Each line must be one whole object: mend or remove it.")
    except (RecursionError, ValueError):
        return Record(number, {}, _TOO_DEEP)
    if not isinstance(value, dict):
        return Record(number, {}, 'expected an object such as {"text": "..."}. Mend or remove the line.')
    return Record(number, value)


def read_json_lines(file: TextFile) -> Iterator[Record]:
    return (parse_json_line(number, line) for number, line in file.lines() if line.strip())


class _Scanner:
    """Holds little more of the file than one value."""

    def __init__(self, file: TextFile, stream: TextIO) -> None:
        self._file, self._stream, self.text, self._at, self.line = file, stream, "", 0, 1

    def _read_more(self) -> bool:
        more = self._stream.read(max(1 << 20, len(self.text) - self._at))
        self.text, self._at = self.text[self._at :] + more, 0
        return bool(more)

    def advance(self, count: int) -> None:
        self.line += self.text.count("\n", self._at, self._at + count)
        self._at += count

    def peek(self) -> str:
        """The next character that is no space; empty at the end."""
        while True:
            self.advance(len(_SPACE.match(self.text, self._at)[0]))  # type: ignore[index]
            if self._at < len(self.text) or not self._read_more():
                return self.text[self._at : self._at + 1]

    def take(self, marks: str) -> str:
        if not (mark := self.peek()) or mark not in marks:
            found = f"found {mark}" if mark else "but the file ends"
            raise self._file.error(self.line, f"not valid JSON (expected {' or '.join(marks)}, {found}). Mend it.")
        self.advance(1)
        return mark

    def match(self, pattern: re.Pattern[str]) -> str:
        return found[0] if self.peek() and (found := pattern.match(self.text, self._at)) else ""

    def value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self._at, error.pos)
                may_go_on = error.pos > len(self.text) - 20 or error.msg.startswith("Unterminated")
                if may_go_on and len(self.text) - self._at >= LONGEST_RECORD:
                    raise self._file.error(self.line, TOO_LONG) from None
                if not (may_go_on and self._read_more()):
                    raise self._file.error(line, f"{_invalid(error)}. Mend it.") from None
            except (RecursionError, ValueError):
                raise self._file.error(self.line, _TOO_DEEP) from None
            else:
                text = self.text[self._at : end]
                self.advance(len(text))
                return value, text


def _elements(scanner: _Scanner) -> Iterator[None]:
    """Stops in front of each record."""
    if scanner.peek() == "{" and (wrapper := scanner.match(_WRAPPER)):
        scanner.advance(len(wrapper))
        yield from _elements(scanner)
        while scanner.take(",}") == ",":
            scanner.value(), scanner.take(":"), scanner.value()
    elif scanner.peek() == "[" or scanner.match(_KEYED):
        closing = "]" if scanner.take("[{") == "[" else "}"
        while scanner.peek() != closing:
            if closing == "}":
                scanner.value(), scanner.take(":"), scanner.peek()
            yield
            if scanner.peek() != closing:
                scanner.take("," + closing)
        scanner.take(closing)
    else:
        yield


def read_json_document(file: TextFile) -> Iterator[Record]:
    """A list of records, perhaps inside an object; an object of records; or one record after another."""
    with file.stream() as stream:
        scanner = _Scanner(file, stream)
        while scanner.peek():
            for _ in _elements(scanner):
                line, (value, text) = scanner.line, scanner.value()
                fields, problem = value, file.undecoded(text)
                if isinstance(value, str):
                    fields = {"text": value}
                elif not isinstance(value, dict):
                    fields, problem = {}, 'expected an object such as {"text": "..."}. Mend or remove it.'
                yield Record(line, fields, problem, stored_position(stream))
