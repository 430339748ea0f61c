"""The document type, and the limits that keep a document and a paragraph small."""

from collections.abc import Iterable, Iterator

Document = list[str]  # paragraphs; no sentence spans two

LONGEST_DOCUMENT = 250_000  # characters; above the longest encyclopedia articles
LONGEST_PARAGRAPH = 50_000


def cut_documents(paragraphs: Iterable[str], longest: int = LONGEST_DOCUMENT) -> Iterator[Document]:
    """One text as documents: a new one starts at the first paragraph after `longest` characters.

    A text with nothing in it gives one empty document, so that it can be counted.
    """
    document: Document = []
    size, is_first = 0, True
    for paragraph in filter(None, map(str.strip, paragraphs)):
        for part in _cut_paragraph(paragraph) if len(paragraph) > LONGEST_PARAGRAPH else (paragraph,):
            document.append(part)
            size += len(part)
            if size >= longest:
                yield document
                document, size, is_first = [], 0, False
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
