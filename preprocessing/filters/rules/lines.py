"""A document as the lines that the rules speak of."""

import sys

from bertforge.preprocessing.readers.documents import Document, SpacedDocument, cut_documents, gaps_of, text_of


def lines_of(document: Document) -> list[str]:
    """Stripped, and without the blank ones. These are its paragraphs, unless a very long one was cut."""
    if all(gaps_of(document)[1:]):
        return document
    return [stripped for line in text_of(document).split("\n") if (stripped := line.strip())]


def with_lines(document: Document, lines: list[str]) -> SpacedDocument:
    """With each of its lines replaced, or removed where the new one is empty. Indentation and blank lines stay."""
    new_lines, kept, after_blank = iter(lines), [], 0
    blank = 0
    for old in text_of(document).split("\n"):
        if not (stripped := old.strip()):
            blank += 1
            continue
        # Where lines are removed, the widest of the breaks around them is left.
        after_blank, blank = max(after_blank, blank), 0
        if new := next(new_lines):
            kept += [*[""] * after_blank, old.replace(stripped, new, 1)]
            after_blank = 0
    edited = next(cut_documents(kept, longest=sys.maxsize))
    assert isinstance(edited, SpacedDocument)
    return edited
