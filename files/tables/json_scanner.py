"""Going through a JSON document of any size, a value at a time.

Python's own decoder does the parsing. ijson refuses the NaN that Python writes for a missing value, turns half an emoji
into "?", knows no line numbers, and cannot go on after a broken record.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from bertforge.files.text import BOM, LONGEST_RECORD, TOO_LONG, TextFile

DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(rf"[\s{BOM}]*")
STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(rf"{STRING}|[\[\]{{}}]")
_FIRST_KEY = re.compile(r'\{\s*("[^"\n]{0,100}")\s*:')


def describe(error: Exception, where: str = "") -> str:
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at {where}column {error.colno}"
        return f"not valid JSON ({cause}). Mend or remove the record."
    return "the record is nested too deeply. Remove it."


class Scanner:
    def __init__(self, file: TextFile) -> None:
        self._file, self._blocks, self._text, self._at, self.line = file, file.blocks(), "", 0, 1

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        held = [self._text[self._at :]]
        if len(held[0]) >= LONGEST_RECORD:
            raise self._file.error(self.line, TOO_LONG)
        size = 0
        while size <= len(held[0]) and (block := next(self._blocks, None)) is not None:
            held.append(block)
            size += len(block)
        self._text, self._at = "".join(held), 0
        return size > 0

    def _advance(self, to: int) -> str:
        passed, self._at = self._text[self._at : to], to
        self.line += passed.count("\n")
        return passed

    def peek(self) -> str:
        """The next character that is no space; empty at the end."""
        if " " < (mark := self._text[self._at : self._at + 1]) <= "~":
            return mark
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, marks: str) -> str:
        if not (mark := self.peek()) or mark not in marks:
            found = f"found {mark}" if mark else "but the file ends"
            raise self._file.error(self.line, f"not valid JSON (expected {' or '.join(marks)}, {found}). Mend it.")
        return self._advance(self._at + 1)

    def members(self) -> Iterator[str]:
        """Stops in front of each value of the next list or object, and gives its key if it has one."""
        closing = "]" if self._take("[{") == "[" else "}"
        while self.peek() != closing:
            key = str(self.value()[0]) if closing == "}" else ""
            if closing == "}":
                self._take(":")
            self.peek()
            yield key
            if self.peek() != closing:
                self._take("," + closing)
        self._take(closing)

    def value(self) -> tuple[Any, str | None]:
        """The next value, and what is wrong with it. For a broken record, that is its text."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                place = getattr(error, "pos", self._at)
                line = self.line + self._text.count("\n", self._at, place)
                may_go_on = place > len(self._text) - 20 or str(error).startswith("Unterminated")
                if not (may_go_on and self._read_more()):
                    problem = describe(error, f"line {line}, " * (line > self.line))
                    return self._pass_record(line, problem), problem
            else:
                length = end - self._at
                if end < len(self._text) - 2 or not self._read_more():  # a number may go on in the next block
                    return value, self._file.undecoded(self._advance(self._at + length))

    def _pass_record(self, line: int, problem: str) -> str:
        """Goes on to where the broken record's brackets close, or else to the next record that opens as it does."""
        if not (key := _FIRST_KEY.match(self._text, self._at)):
            raise self._file.error(line, problem)
        opening = rf"\{{\s*{re.escape(key[1])}\s*:"
        following = re.compile(rf',\s*("[^"\n]*"\s*:\s*)?{opening}|(?<=[}}\]]\n){opening}')
        while not (found := following.search(self._text, self._at + 1)) and self._read_more():
            pass
        depth = 0
        for token in _TOKEN.finditer(self._text, self._at, found.start() if found else len(self._text)):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if not depth:
                return self._advance(token.end())
        if not found:
            raise self._file.error(line, problem)
        return self._advance(found.start())
