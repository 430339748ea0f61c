"""WikiExtractor's `<doc ...>` ... `</doc>` output. It looks like XML, but is not well-formed."""

import html
import re
from collections.abc import Iterator

from bertforge.files.text import TextFile
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import Layout, ReadOptions, Section, cut_text

OPENING = re.compile(r"<doc[ >]")
JSON_FIELDS = {"id", "url", "title", "text"}  # of its other form
_BOUNDARY = r"\n(?=[ \t]{0,80}<doc[ >])"
_TITLE = re.compile(r' title="(.*)"[^"]*$')
_ENTITY = re.compile(r"&#?\w{1,10};")


def _unescape(text: str) -> str:
    # Only whole entities: `html.unescape` alone also turns "&copy=1" in an address into "©=1".
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def article(title: str, body: str) -> Iterator[Document]:
    first, *others = _unescape(body).strip().split("\n")
    # The first line repeats the title, which is no sentence.
    return cut_documents(others if first.strip() == _unescape(title) else [first, *others])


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
            yield from article(title[1] if title else "", body)
        else:
            section.fault_at(offset, "this <doc> has no </doc>, so the file is cut short. Extract it again.")
            outside = ""
        if outside.strip():
            message = "text outside <doc> ... </doc>. Remove it, or set format=blocks for plain text."
            section.fault_at(offset + len(part) - len(outside.lstrip()), message)
        offset += len(part) + 1
