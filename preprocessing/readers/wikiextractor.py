"""WikiExtractor's `<doc ...>` ... `</doc>` output. It looks like XML, but is not well-formed."""

import html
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
_URL = re.compile(r' url="([^"]*)"')


def cut(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return cut_text(file, Layout(str(file.path), "wikiextractor", file.encoding), _BOUNDARY)


def parse(section: Section) -> Iterator[Document]:
    offset = 0
    for index, part in enumerate(re.split(_BOUNDARY, section.text), 1):
        opening, _, rest = part.lstrip().partition("\n")
        body, closed, outside = rest.rpartition("</doc>")
        if not OPENING.match(opening):
            outside = part
        elif closed:
            title = found[1] if (found := _TITLE.search(opening)) else ""
            url = found[1] if (found := _URL.search(opening)) else ""
            text = section.change("wiki", partial(tidy_extracted, title), body)
            id = html.unescape(title).strip() or f"{section.id_at(section.first_line)}, article {index}"
            yield from cut_documents(text.split("\n"), id=id, url=url)
        else:
            section.fault_at(offset, "this <doc> has no </doc>, so the file is cut short. Extract it again.")
            outside = ""
        if outside.strip():
            message = "text outside <doc> ... </doc>. Remove it, or set format=blocks for plain text."
            section.fault_at(offset + len(part) - len(outside.lstrip()), message)
        offset += len(part) + 1
