"""Common Crawl's WET files: WARC records, of which those of type `conversion` hold a page's text."""

import re
from collections.abc import Iterator

from bertforge.files.text import TextFile
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import Layout, ReadOptions, Section, cut_text

OPENING = r"WARC/\d\.\d+ *\n[\w-]+:"
_BOUNDARY = rf"\n(?={OPENING})"


def cut(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return cut_text(file, Layout(file.path, "wet", file.encoding), _BOUNDARY)


def parse(section: Section) -> Iterator[Document]:
    offset = 0
    for record in re.split(_BOUNDARY, section.text):
        head, body, *_ = *re.split(r"\n *\n", record, maxsplit=1), ""
        headers = {name.lower(): value.strip() for name, value in re.findall(r"(?m)^([\w-]+):(.*)", head)}
        kind, length = headers.get("warc-type"), headers.get("content-length", "")
        if not record.strip():
            pass
        elif not (kind and length.isdecimal()):
            section.fault_at(offset, "this is no WARC record: it lacks a type or a length. Download the file again.")
        # Its line ends may each have been two bytes.
        elif int(length) > len(body.encode()) + body.count("\n") and not body.endswith("\n"):
            section.fault_at(offset, "this record is cut short. Download the file again.")
        elif kind == "conversion":
            yield from cut_documents(body.split("\n"))
        elif kind == "response":
            section.fault_at(
                offset, "this is a WARC file of raw pages. Use the crawl's WET files, which hold the text."
            )
        offset += len(record) + 1
