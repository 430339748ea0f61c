"""Cutting a file into sections that can be parsed apart.

Where the cuts fall depends on the decoded text alone, so neither the workers nor how the file was saved change a row.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bertforge.files.errors import ResumableError, UnclearError, UserError
from bertforge.files.stores import Location
from bertforge.files.tables.records import TableOptions, visible_length
from bertforge.files.text import BOM, LONGEST_RECORD, TOO_LONG, BinaryFileError, TextFile, has_surrogates
from bertforge.preprocessing.readers.documents import CHAPTER, LONGEST_ID, LONGEST_URL, bounded, break_before
from bertforge.preprocessing.settings import CleanSettings

SECTION_CHARACTERS = 1 << 20
SAMPLE_CHARACTERS = 1 << 17  # what a file is judged by
BROKEN_RECORDS, BROKEN_FILES = "broken records", "damaged or unreadable files"
BINARY_FILES = "images, PDFs and other binary files in archives"
FAULTS_KEPT = 10


@dataclass(frozen=True)
class ReadOptions:
    format: str = "auto"
    encoding: str = "auto"
    text_field: str = "auto"
    language: str = "auto"
    skip_bad: bool = False
    separator: str = "auto"
    header: str = "auto"
    clean: CleanSettings = field(default_factory=CleanSettings)
    scratch: Location | None = None
    chapter: int = CHAPTER

    @property
    def table(self) -> TableOptions:
        separator = "tab" if self.format == "tsv" and self.separator == "auto" else self.separator
        names = () if self.text_field == "auto" else (self.text_field, *self.text_field.split("+"))
        return TableOptions(self.encoding, separator, self.header, names)


@dataclass(frozen=True)
class Layout:
    """How one file is read."""

    path: str  # as messages name it
    format: str
    encoding: str | None = None
    text_field: str | None = None
    details: Any = None  # what else its format has learnt from the file's start

    def __str__(self) -> str:
        chosen = {"format": self.format, "encoding": self.encoding, "text_field": self.text_field}
        return " ".join(f"{name}={value}" for name, value in chosen.items() if value)


class Packed(NamedTuple):
    """A page or a small member of an archive, still as bytes."""

    name: str
    content: bytes
    url: str = ""
    note: str = ""  # a page's encoding, or how messages name a member


@dataclass
class Section:
    layout: Layout
    first_line: int = 1
    text: str = ""
    texts: list[str] = field(default_factory=list)  # instead of `text`, a table's cells
    titles: list[str | None] = field(default_factory=list)  # of those cells that are wiki articles
    names: list[tuple[str, str]] = field(default_factory=list)  # the id, if it has one, and the URL of each of `texts`
    numbers: list[int] = field(default_factory=list)  # the line, row or record of each of `texts`
    first_column: int = 0  # the characters of the first line that are in earlier sections
    member: str = ""  # the name of its file in an archive
    packed: list[Packed] = field(default_factory=list)  # instead of `text`; parsing then fills `texts`
    inner: "Section | None" = None  # of an archive's large member, which comes after the small ones in `packed`
    members: Counter[str] = field(default_factory=Counter)  # of an archive, by how they were read
    is_first: bool = False
    is_last: bool = False
    position: int = 0  # how far into the stored file it reaches, in bytes
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    left_out: list[tuple[str, str, str]] = field(default_factory=list)  # (reason, id, URL), of those that have an id
    faults: list[str] = field(default_factory=list)  # the first few
    unread: Counter[str] = field(default_factory=Counter)  # characters of prose that are not in `text`, by where
    changed: Counter[str] = field(default_factory=Counter)  # texts, by the key under `clean`
    clean: CleanSettings = field(default_factory=CleanSettings)
    chapter: int = CHAPTER  # the characters after which a book's next document starts
    doubt: str | None = None  # about the encoding
    question: UserError | None = None  # what must be settled before the file can be read

    @property
    def size(self) -> int:
        """Before parsing, in characters or bytes."""
        packed = sum(len(one.content) for one in self.packed) + (self.inner.size if self.inner else 0)
        return packed or len(self.text) + sum(map(len, self.texts))

    def id_at(self, number: int, unit: str = "line") -> str:
        """For a document that has no id of its own."""
        place = f"{unit} {number}"
        if not (self.member or self.first_column):
            return place
        if self.first_column and number == self.first_line:
            place += f", character {self.first_column + 1}"
        elif self.member and number == 1:
            return self.member
        return f"{self.member}, {place}" if self.member else place

    def change(self, key: str, clean: Callable[[str], str], text: str) -> str:
        """The one way in which a reader alters text: it obeys `clean.KEY`, and counts."""
        if getattr(self.clean, key) is False:
            return text
        cleaned = clean(text)
        self.changed[key] += cleaned != text
        return cleaned

    def leave_out(self, reason: str, id: str, url: str = "") -> None:
        self.dropped[reason] += 1
        if id:
            self.left_out.append((reason, bounded(id, LONGEST_ID), bounded(url, LONGEST_URL)))

    def fault(self, error: UserError | str, reason: str = BROKEN_RECORDS, id: str = "") -> None:
        """Notes bad input. Whoever reads the section decides whether that ends the job."""
        self.leave_out(reason, id)
        if len(self.faults) < FAULTS_KEPT:
            self.faults.append(str(error))

    def broken(self, error: UserError, is_member: bool = False) -> None:
        """Notes a file that cannot be read any further."""
        if isinstance(error, ResumableError):
            raise error
        if is_member and isinstance(error, BinaryFileError):
            self.dropped[BINARY_FILES] += 1
        else:
            self.fault(error, BROKEN_FILES)
            self.question = error if isinstance(error, UnclearError) else None

    def fault_at(self, offset: int, message: str) -> None:
        """`offset` is into `text`."""
        # Counting lines for every fault would take quadratic time in a section that is all faults.
        line = self.first_line + self.text.count("\n", 0, offset) if len(self.faults) < FAULTS_KEPT else 0
        self.fault(f"{self.layout.path}, line {line}: {message}", id=self.id_at(line) if line else "")


def _without_undecoded(section: Section, file: TextFile, keep_line_numbers: bool) -> Section:
    if has_surrogates(section.text):
        kept = []
        for number, line in enumerate(section.text.split("\n"), section.first_line):
            if problem := file.undecoded(line):
                section.fault(file.error(number, problem), id=section.id_at(number))
                section.unread[BROKEN_RECORDS] += visible_length(line)
            if not problem or keep_line_numbers:  # in plain text, an empty line would end a document
                kept.append("" if problem else line)
        section.text = "\n".join(kept)
    return section


def cut_text(file: TextFile, layout: Layout, boundary: str, whole_records: bool = True) -> Iterator[Section]:
    """Sections that end where `boundary` ends. Unless records must stay whole, a text with none is cut anyway."""
    pattern, longest = re.compile(boundary), LONGEST_RECORD if whole_records else 2 * SECTION_CHARACTERS
    blocks, held, line, column = file.blocks(), "", 1, 0
    ended, passing_over, damage = False, False, None

    def read_more() -> None:
        nonlocal held, ended, damage
        more = [held]
        try:
            while sum(map(len, more[1:])) < max(SECTION_CHARACTERS, len(held) // 2):
                more.append(next(blocks).replace(BOM, ""))
        except (StopIteration, UserError) as end:
            ended, damage = True, end if isinstance(end, UserError) else None
        held = "".join(more)
        if damage:  # what came before it is sound, up to the last whole record
            held = held[: max((one.end() for one in pattern.finditer(held)), default=0 if whole_records else len(held))]

    while held or not ended:
        least = 0 if passing_over else SECTION_CHARACTERS
        while not (found := pattern.search(held, least, longest)) and not ended and len(held) < longest:
            read_more()

        is_endless = not found and len(held) >= longest
        if is_endless and whole_records:
            stop = max((one.end() for one in pattern.finditer(held, 0, longest)), default=0)
        elif is_endless:
            stop = break_before(held, 0, SECTION_CHARACTERS)
        else:
            stop = found.end() if found else len(held)
        section = Section(
            layout, line, "" if passing_over else held[:stop], first_column=column, position=file.position
        )
        if is_endless and not stop and not passing_over:
            section.fault(file.error(line, TOO_LONG))
        passing_over = is_endless and not stop
        stop = stop or (longest if passing_over else len(held))
        column = stop - 1 - last if (last := held.rfind("\n", 0, stop)) >= 0 else column + stop
        line, held = line + held.count("\n", 0, stop), held[stop:]
        if not (held or ended):  # to know whether this one is the last
            read_more()
        section.is_last = ended and not held and not damage
        yield _without_undecoded(section, file, keep_line_numbers=whole_records)
    if damage:
        raise damage
