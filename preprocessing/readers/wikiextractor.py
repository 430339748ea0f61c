"""WikiExtractor's `<doc ...>` ... `</doc>` output. It looks like XML, but is not well-formed."""

import re
from collections.abc import Iterator
from functools import partial

from bertforge.files.text import TextFile
from bertforge.preprocessing.readers.cleaning import tidy_extracted
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import Layout, ReadOptions, Section, cut_text

OPENING = re.compile(r"<doc[ >]")
_BOUNDARY = r"\n(?=[ \t]{0,80}<doc[ >])"
_TITLE = re.compile(r' title="(.*)"[^"]*$')


def cut(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return cut_text(file, Layout(file.path, "wikiextractor", file.encoding), _BOUNDARY)


def parse(section: Section) -> Iterator[Document]:
    offset = 0
    for part in re.split(_BOUNDARY, section.text):
        opening, _, rest = part.lstrip().partition("\n")
        body, closed, outside = rest.rpartition("</doc>")
        if not OPENING.match(opening):
            outside = part
        elif closed:
            title = _TITLE.search(opening)
            text = section.change("wiki", partial(tidy_extracted, title[1] if title else ""), body)
            yield from cut_documents(text.split("\n"))
        else:
            section.fault_at(offset, "this <doc> has no </doc>, so the file is cut short. Extract it again.")
            outside = ""
        if outside.strip():
            message = "text outside <doc> ... </doc>. Remove it, or set format=blocks for plain text."
            section.fault_at(offset + len(part) - len(outside.lstrip()), message)
        offset += len(part) + 1
