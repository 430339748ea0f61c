"""WikiExtractor's `<doc ...>` ... `</doc>` output. It looks like XML, but is not well-formed."""

import html
import re
from collections.abc import Iterator

from bertforge.files.text import TextFile
from bertforge.preprocessing.readers.documents import Document, bounded_lines, cut_documents

OPENING = re.compile(r"<doc[ >]")
_TITLE = re.compile(r' title="(.*)"[^"]*$')
_ENTITY = re.compile(r"&#?\w{1,10};")


def _unescape(text: str) -> str:
    # Only whole entities: `html.unescape` alone also turns "&copy=1" in an address into "©=1".
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def _body(file: TextFile, lines: Iterator[tuple[int, str]], opened_at: int, title: str | None) -> Iterator[str]:
    for _, line in lines:
        if OPENING.match(line):
            break
        closes = line.endswith("</doc>")
        if text := _unescape(line.removesuffix("</doc>")):
            if text != title:  # the first line repeats the title, which is no sentence
                yield text
            title = None
        if closes:
            return
    raise file.error(opened_at, "this <doc> has no </doc>, so the file is cut short. Extract it again.")


def read_wikiextractor(file: TextFile) -> Iterator[Document]:
    lines = bounded_lines(file)
    for index, line in lines:
        if OPENING.match(line):
            title = _TITLE.search(line)
            yield from cut_documents(_body(file, lines, index, _unescape(title[1]) if title else None))
        elif line:
            raise file.error(index, "text outside <doc> ... </doc>. Remove it, or set format=blocks for plain text.")
