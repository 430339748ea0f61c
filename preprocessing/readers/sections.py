"""Cutting a file into sections that can be parsed apart.

Where the cuts fall depends on the decoded text alone, so neither the workers nor how the file was saved change a row.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError
from bertforge.files.text import LONGEST_RECORD, TOO_LONG, UNDECODED, TextFile, stored_position
from bertforge.preprocessing.readers.documents import break_before

SECTION_CHARACTERS = 1 << 20
SAMPLE_CHARACTERS = 1 << 17  # what a file is judged by
BROKEN_RECORDS, BROKEN_FILES = "broken records", "damaged or unreadable files"
_LONGEST_BOUNDARY = 200
_FAULTS_KEPT = 10


@dataclass(frozen=True)
class ReadOptions:
    format: str = "auto"
    encoding: str = "auto"
    text_field: str = "auto"
    language: str = "auto"
    skip_bad: bool = False
    scratch: Path | None = None


@dataclass(frozen=True)
class Layout:
    """How one file is read."""

    path: Path
    format: str
    encoding: str | None = None
    text_field: str | None = None
    details: Any = None  # what else its format has learnt from the file's start

    def __str__(self) -> str:
        chosen = {"format": self.format, "encoding": self.encoding, "text_field": self.text_field}
        return " ".join(f"{name}={value}" for name, value in chosen.items() if value)


@dataclass
class Section:
    layout: Layout
    first_line: int = 1
    text: str = ""
    texts: list[str] = field(default_factory=list)  # instead of `text`, a table's cells
    is_last: bool = False
    position: int = 0  # how far into the stored file it reaches, in bytes
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    faults: list[str] = field(default_factory=list)  # the first few

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self.texts))

    def fault(self, error: UserError | str, reason: str = BROKEN_RECORDS) -> None:
        """Notes bad input. Whoever reads the section decides whether that ends the job."""
        self.dropped[reason] += 1
        if len(self.faults) < _FAULTS_KEPT:
            self.faults.append(str(error))

    def fault_at(self, offset: int, message: str) -> None:
        """`offset` is into `text`."""
        # Counting lines for every fault would take quadratic time in a section that is all faults.
        line = self.first_line + self.text.count("\n", 0, offset) if len(self.faults) < _FAULTS_KEPT else 0
        self.fault(f"{self.layout.path}, line {line}: {message}")


def _without_undecoded(section: Section, file: TextFile) -> Section:
    if not section.text.isascii() and UNDECODED.search(section.text):
        lines = section.text.split("\n")
        for index, line in enumerate(lines):
            if problem := file.undecoded(line):
                section.fault(file.error(section.first_line + index, problem))
                lines[index] = ""
        section.text = "\n".join(lines)
    return section


def cut_text(file: TextFile, layout: Layout, boundary: str, whole_records: bool = True) -> Iterator[Section]:
    """Sections that end where `boundary` ends. Unless records must stay whole, a text with none is cut anyway."""
    pattern, longest = re.compile(boundary), LONGEST_RECORD if whole_records else 2 * SECTION_CHARACTERS
    held, line, ended, passing_over = "", 1, False, False
    with file.stream() as stream:
        while held or not ended:
            least = searched = 0 if passing_over else SECTION_CHARACTERS
            while not (found := pattern.search(held, searched)) and not ended and len(held) < longest:
                searched = max(least, len(held) - _LONGEST_BOUNDARY)
                more = stream.read(SECTION_CHARACTERS)
                held, ended = held + more.replace("\ufeff", ""), not more  # joined files have a mark at each seam

            is_endless = not found and not ended
            if is_endless and whole_records:
                stop = max((one.end() for one in pattern.finditer(held)), default=0)
            elif is_endless:
                stop = break_before(held, 0, SECTION_CHARACTERS)
            else:
                stop = found.end() if found else len(held)
            text = "" if passing_over else held[:stop]
            section = Section(layout, line, text, is_last=ended and stop == len(held), position=stored_position(stream))
            if is_endless and not stop and not passing_over:
                section.fault(file.error(line, TOO_LONG))
            passing_over = is_endless and not stop
            stop = stop or len(held)
            line, held = line + held.count("\n", 0, stop), held[stop:]
            if not (held or ended):  # to know whether this one is the last
                held = stream.read(1)
                section.is_last = ended = not held
            yield _without_undecoded(section, file)
