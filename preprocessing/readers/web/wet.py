"""Common Crawl's WET files: WARC records, of which those of type `conversion` hold a page's text."""

from collections.abc import Iterator

from bertforge.files.errors import UserError
from bertforge.files.text import BOM, LONGEST_RECORD, TOO_LONG, TextFile
from bertforge.preprocessing.readers import sections
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import Layout, ReadOptions, Section
from bertforge.preprocessing.readers.web.records import read_records

NO_PAGE = "WARC records that hold no page"


def cut(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    file = TextFile(file.path, "utf-8" if options.encoding == "auto" else options.encoding)  # as the format has it
    section, size = Section(Layout(str(file.path), "wet", file.encoding)), 0
    try:
        for number, record in enumerate(read_records(file.path, LONGEST_RECORD)):
            text = record.body.decode(file.encoding, "surrogateescape")
            if record.kind == "response":
                raise UserError(f"{file.path}: this is a WARC file of raw pages, and no WET file. Set format=warc.")
            if problem := TOO_LONG if record.length > LONGEST_RECORD else record.problem or file.undecoded(text):
                section.fault(f"{file.path}, record {max(number, 1)}: {problem}", id=f"record {number}")
            elif record.kind == "conversion":
                section.texts.append(text)
                section.names.append((record.id, record.url))
                section.numbers.append(number)
            elif record.kind not in (None, "warcinfo"):
                section.leave_out(NO_PAGE, record.id, record.url)
            section.position = record.position
            if (size := size + len(text)) >= sections.SECTION_CHARACTERS:
                yield section
                section, size = Section(section.layout, position=section.position), 0
    except (UserError, OSError) as error:
        section.fault(error if isinstance(error, UserError) else f"{file.path}: {error}.", sections.BROKEN_FILES)
    yield section


def parse(section: Section) -> Iterator[Document]:
    for text, (id, url), number in zip(section.texts, section.names, section.numbers, strict=True):
        lines = text.replace(BOM, "").replace("\r\n", "\n").replace("\r", "\n").split("\n")
        yield from cut_documents(lines, id=id or section.id_at(number, "record"), url=url)
