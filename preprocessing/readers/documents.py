"""The document type, and the limits that keep a document and a paragraph small."""

import operator
from collections.abc import Iterable, Iterator

Document = list[str]  # paragraphs; no sentence spans two

LONGEST_DOCUMENT = 250_000  # characters; above the longest encyclopedia articles
LONGEST_PARAGRAPH = 50_000
CHAPTER = 16_000  # characters; the usual size of a book's documents


class SpacedDocument(list[str]):
    """A document that also knows the white space before each paragraph: line breaks, blank lines and indentation."""

    __slots__ = ("gaps", "id", "url")

    def __init__(self) -> None:
        self.gaps: list[str] = []
        self.id = self.url = ""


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


def cut_documents(lines: Iterable[str], longest: int = LONGEST_DOCUMENT) -> Iterator[Document]:
    """One text as documents: a new one starts at the first paragraph after `longest` characters.

    A text with nothing in it gives one empty document, so that it can be counted.
    """
    document, size, is_first, gap = SpacedDocument(), 0, True, ""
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
                    document, size, is_first = SpacedDocument(), 0, False
        gap += (trailing if paragraph else line) + "\n"
    if document or is_first:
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
