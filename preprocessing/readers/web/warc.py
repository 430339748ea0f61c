"""WARC files of raw pages. Cutting only sorts the records out, and leaves decoding and extraction to the workers."""

import re
from collections.abc import Iterator

from bertforge.files.archives import OpenFile, first_bytes
from bertforge.files.errors import UserError
from bertforge.preprocessing.readers import sections
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import Layout, Packed, ReadOptions, Section
from bertforge.preprocessing.readers.web import charsets, limits, pages, responses, wet
from bertforge.preprocessing.readers.web.limits import LeftOutError
from bertforge.preprocessing.readers.web.records import OPENING, Record, read_records

REVISITS = "pages that the crawler had stored before"
_FILE_OPENING = re.compile(rb"\s*" + OPENING.encode())
_TELLING_KIND = re.compile(rb"(?i)\nWARC-Type: *(conversion|response|request|resource|revisit)")
_ABOUT_PAGES = (None, "warcinfo", "request", "metadata")


def is_warc(file: OpenFile, start: bytes) -> bool:
    """As opposed to WET."""
    kind = _FILE_OPENING.match(start) and _TELLING_KIND.search(first_bytes(file, sections.SAMPLE_CHARACTERS))
    return bool(kind and kind[1].lower() != b"conversion")


def _response(record: Record) -> bytes:
    """Of a record that holds a whole HTML page."""
    if record.kind not in ("response", "resource"):
        raise LeftOutError(REVISITS if record.kind == "revisit" else wet.NO_PAGE)
    response = record.body
    if record.kind == "resource":  # a page that did not come by HTTP
        response = f"HTTP/1.1 200\nContent-Type: {record.content_type}\n\n".encode() + response
    headers, _ = responses.split_response(response[: responses.LONGEST_HEAD])
    if not responses.may_be_html(headers.get("content-type", "")):
        raise LeftOutError(responses.NOT_HTML)
    if record.is_truncated or record.length > limits.LARGEST_PAGE:
        raise LeftOutError(responses.TRUNCATED if record.is_truncated else limits.TOO_LARGE)
    return response


def cut(file: OpenFile, options: ReadOptions) -> Iterator[Section]:
    pages.require_library(file)
    if not _FILE_OPENING.match(first_bytes(file, 1000)):
        raise UserError(f"{file}: this is no WARC file. Leave format out, or name another.")
    section, size, number = Section(Layout(str(file), "warc")), 0, 0
    try:
        for number, record in enumerate(read_records(file, limits.LARGEST_PAGE)):
            section.position = record.position
            if record.problem:
                section.fault(f"{file}, record {max(number, 1)}: {record.problem}", id=f"record {number}")
            elif record.kind not in _ABOUT_PAGES:
                try:
                    section.packed.append(Packed(record.id, _response(record), record.url))
                except LeftOutError as reason:
                    section.leave_out(str(reason), record.id or f"record {number}", record.url)
                    size += len(record.url) + 100  # or a file of images would be one section
                else:
                    section.numbers.append(number)
                    size += record.length
            if size >= sections.SECTION_CHARACTERS:
                yield section
                section, size = Section(section.layout, position=section.position), 0
    except UserError as error:
        section.fault(error, sections.BROKEN_FILES)
    except OSError as error:
        cause = f"the file is damaged ({error}). Download it again."
        section.fault(f"{file}, record {number + 1}: {cause}", sections.BROKEN_FILES)
    yield section


def parse(section: Section) -> Iterator[Document]:
    for page, number in zip(section.packed, section.numbers, strict=True):
        id = page.name or section.id_at(number, "record")
        try:
            headers, body = responses.split_response(page.content)
            codec = charsets.codec_of(responses.charset_in(headers.get("content-type", "")))
            text, _ = pages.page_text(section, responses.page_of(headers, body), codec)
        except LeftOutError as reason:
            section.leave_out(str(reason), id, page.url)
        else:
            yield from cut_documents(text.splitlines(), id=id, url=page.url)
