"""What the readers share: the document type, and the limits that keep a document and a line small."""

from collections.abc import Iterable, Iterator

from bertforge.files.text import TextFile

Document = list[str]  # paragraphs; no sentence spans two

LONGEST_DOCUMENT = 250_000  # characters; above the longest encyclopedia articles
LONGEST_PARAGRAPH = 50_000


def cut_documents(paragraphs: Iterable[str], longest: int = LONGEST_DOCUMENT) -> Iterator[Document]:
    """One text as documents: a new one starts at the first paragraph after `longest` characters."""
    document: Document = []
    size = 0
    for paragraph in paragraphs:
        for part in _cut_paragraph(paragraph.strip()):
            document.append(part)
            size += len(part)
            if size >= longest:
                yield document
                document, size = [], 0
    if document:
        yield document


def _break_before(text: str, start: int, stop: int) -> int:
    """The best place to cut in the second half of text[start:stop]: after a sentence, else after a word."""
    for marks in ((". ", "。", "? ", "! "), (" ",)):
        if (found := max(text.rfind(mark, (start + stop) // 2, stop) for mark in marks)) >= 0:
            return found + 1
    return stop


def _cut_paragraph(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > LONGEST_PARAGRAPH:
        stop = _break_before(text, start, start + LONGEST_PARAGRAPH)
        yield text[start:stop]
        start = stop
    if start < len(text):
        yield text[start:]


def bounded_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    """(index, stripped line). A huge line is never held whole: it comes in parts, all with its index."""
    rest, index = "", 0
    for index, part in file.lines(LONGEST_PARAGRAPH):
        line, rest = rest + part, ""
        if len(part) == LONGEST_PARAGRAPH and not part.endswith("\n"):
            stop = _break_before(line, 0, len(line) - 1)
            line, rest = line[:stop], line[stop:]
        yield index, line.strip()
    if rest:
        yield index, rest.strip()
