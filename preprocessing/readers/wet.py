"""Common Crawl's WET files: WARC records, of which those of type `conversion` hold a page's text."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bertforge.files.archives import Unpacked
from bertforge.files.errors import UserError
from bertforge.files.text import BOM, LONGEST_RECORD, TOO_LONG, TextFile
from bertforge.preprocessing.readers import sections
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import Layout, ReadOptions, Section

OPENING = r"WARC/\d\.\d+ *\n[\w-]+:"
_OVERRUN = "it does not end where its Content-Length says. Download the file again, and do not save it from an editor."


class _Record(NamedTuple):
    kind: str | None
    body: bytes
    problem: str | None
    name: tuple[str, str] = ("", "")


def _checked(record: _Record, copy: Unpacked, end: float) -> _Record:
    """The library passes silently over what lies between records, so a second reading shows where this one ends."""
    tail = b""
    while copy.size < end and (block := copy.read(int(min(end - copy.size, 1 << 16)))):
        tail = (tail + block)[-1024:]
    is_exact = tail.rstrip().endswith(record.body.rstrip()[-32:]) if record.kind else not tail.strip()
    return record if is_exact or record.problem else record._replace(problem=_OVERRUN)


def _records(file: TextFile) -> Iterator[_Record]:
    """The first is what lies before the file's first record."""
    from fastwarc.warc import ArchiveIterator

    with Unpacked(file.path) as unpacked, Unpacked(file.path) as copy:
        last = _Record(None, b"", None)
        for found in ArchiveIterator(unpacked, parse_http=False, quirks_mode=True, stream_detect=False):
            yield _checked(last, copy, found.stream_pos)
            last = _Record(found.headers.get("WARC-Type"), found.reader.read(LONGEST_RECORD), None)
            last = last._replace(
                name=(found.headers.get("WARC-Record-ID", ""), found.headers.get("WARC-Target-URI", ""))
            )
            if found.content_length > LONGEST_RECORD:
                last = last._replace(problem=TOO_LONG)
            elif len(last.body) < found.content_length or not (last.kind and "Content-Length" in found.headers):
                last = last._replace(problem="it is cut short. Download the file again.")
            file.position = unpacked.position
        yield _checked(last, copy, math.inf)


def cut(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    file = TextFile(file.path, "utf-8" if options.encoding == "auto" else options.encoding)  # as the format has it
    section, size = Section(Layout(str(file.path), "wet", file.encoding)), 0
    try:
        for number, (kind, body, problem, name) in enumerate(_records(file)):
            text = body.decode(file.encoding, "surrogateescape")
            if kind == "response":
                raise UserError(f"{file.path}: this is a WARC file of raw pages. Use the crawl's WET files instead.")
            if problem := problem or file.undecoded(text):
                section.fault(f"{file.path}, record {max(number, 1)}: {problem}")
            elif kind == "conversion":
                section.texts.append(text)
                section.names.append(name)
                section.numbers.append(number)
            elif kind not in (None, "warcinfo"):
                section.dropped["WARC records that hold no page"] += 1
            section.position = file.position
            if (size := size + len(text)) >= sections.SECTION_CHARACTERS:
                yield section
                section, size = Section(section.layout), 0
    except (UserError, OSError) as error:
        section.fault(error if isinstance(error, UserError) else f"{file.path}: {error}.", sections.BROKEN_FILES)
    yield section


def parse(section: Section) -> Iterator[Document]:
    for text, (id, url), number in zip(section.texts, section.names, section.numbers, strict=True):
        lines = text.replace(BOM, "").replace("\r\n", "\n").replace("\r", "\n").split("\n")
        yield from cut_documents(lines, id=id or section.id_at(number, "record"), url=url)
