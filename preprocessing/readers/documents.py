"""The document type, and the limits that keep a document and a paragraph small."""

import operator
import zlib
from collections.abc import Iterable, Iterator

Document = list[str]  # paragraphs; no sentence spans two

LONGEST_DOCUMENT = 250_000  # characters; above the longest encyclopedia articles
LONGEST_PARAGRAPH = 50_000
CHAPTER = 16_000  # characters; the usual size of a book's documents
LONGEST_ID, LONGEST_URL = 200, 2000  # characters


class SpacedDocument(list[str]):
    """A document that also knows the white space before each paragraph: line breaks, blank lines and indentation."""

    __slots__ = ("gaps", "id", "url")

    def __init__(self, id: str = "", url: str = "") -> None:
        self.gaps: list[str] = []
        self.id, self.url = id, url


def gaps_of(document: Document) -> list[str]:
    """What stands before each paragraph. The first has nothing."""
    return document.gaps if isinstance(document, SpacedDocument) else ["", *"\n" * (len(document) - 1)]


def id_of(document: Document) -> str:
    """The id that its record gives it, or else its place in the file."""
    return document.id if isinstance(document, SpacedDocument) else ""


def url_of(document: Document) -> str:
    return document.url if isinstance(document, SpacedDocument) else ""


def text_of(document: Document) -> str:
    return "".join(map(operator.add, gaps_of(document), document))


def bounded(name: str, longest: int) -> str:
    """Valid UTF-8. Long names that differ stay different."""
    name = name if name.isascii() else name.encode("utf-8", "backslashreplace").decode()
    return name if len(name) <= longest else f"{name[: longest - 9]}~{zlib.crc32(name.encode()):08x}"


def cut_documents(
    lines: Iterable[str], longest: int = LONGEST_DOCUMENT, id: str = "", url: str = ""
) -> Iterator[Document]:
    """One text as documents: a new one starts at the first paragraph after `longest` characters, as `id#2` and so on.

    A text with nothing in it gives one empty document, so that it can be counted.
    """
    id = id if len(id) <= LONGEST_ID and id.isascii() else bounded(id, LONGEST_ID)
    url = url and bounded(url, LONGEST_URL)
    document, size, number, gap = SpacedDocument(id, url), 0, 1, ""
    for line in lines:
        if paragraph := line.strip():
            indent, _, trailing = line.partition(paragraph) if paragraph != line else ("", "", "")
            gap += indent
            for part in _cut_paragraph(paragraph) if len(paragraph) > LONGEST_PARAGRAPH else (paragraph,):
                document.gaps.append(gap if document else "")
                document.append(part)
                size, gap = size + len(part), ""
                if size >= longest:
                    yield document
                    number += 1
                    document, size = SpacedDocument(f"{id}#{number}", url), 0
        gap += (trailing if paragraph else line) + "\n"
    if document or number == 1:
        yield document


def break_before(text: str, start: int, stop: int) -> int:
    """The best place to cut in the second half of text[start:stop]: after a line, else a sentence, else a word."""
    for marks in (("\n",), (". ", "。", "? ", "! "), (" ",)):
        if (found := max(text.rfind(mark, (start + stop) // 2, stop) for mark in marks)) >= 0:
            return found + 1
    return stop


def _cut_paragraph(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > LONGEST_PARAGRAPH:
        stop = break_before(text, start, start + LONGEST_PARAGRAPH)
        yield text[start:stop]
        start = stop
    yield text[start:]
