"""A document as the lines that the rules speak of."""

import sys

from bertforge.preprocessing.readers.documents import Document, cut_documents


def lines_of(text: str) -> list[str]:
    """Stripped, and without the blank ones."""
    return [stripped for line in text.split("\n") if (stripped := line.strip())]


def with_lines(text: str, lines: list[str]) -> Document:
    """With each of its lines replaced, or removed where the new one is empty. Indentation and blank lines stay."""
    new_lines, kept = iter(lines), []
    blank = after_blank = 0
    for old in text.split("\n"):
        if not (stripped := old.strip()):
            blank += 1
            continue
        # Where lines are removed, the widest of the breaks around them is left.
        after_blank, blank = max(after_blank, blank), 0
        if new := next(new_lines):
            kept += [*[""] * after_blank, old.replace(stripped, new, 1)]
            after_blank = 0
    return next(cut_documents(kept, longest=sys.maxsize))
