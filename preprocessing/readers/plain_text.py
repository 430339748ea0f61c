"""Plain text, in its three usual layouts."""

import itertools
import re
import statistics
from collections.abc import Iterator

from bertforge.files.text import TextFile
from bertforge.preprocessing.readers.documents import LONGEST_PARAGRAPH, Document, bounded_lines, cut_documents

SAMPLE_CHARACTERS = 1 << 17
_BOOK_DOCUMENT = 16_000  # characters, about a chapter
_SENTENCE_END = re.compile(r"[.!?:。！？…][\"'”’»)\]」]*$")
_INNER_SENTENCE_END = re.compile(r"\w\w[.!?][\"'”’»)]? +[^\sa-z]|[。！？][^”」]")


def _is_hard_wrapped(lines: list[str]) -> bool:
    """Whether lines end at a margin, rather than where their sentences do."""
    continued = [line for line, following in itertools.pairwise(lines) if line and following]
    if len(continued) < 3:
        return False
    lengths = sorted(map(len, continued))
    margin = lengths[int(0.9 * len(lengths))]
    full = [line for line in continued if len(line) >= 0.75 * margin and not _SENTENCE_END.search(line)]
    # Sentences of even length with no full stops look wrapped too, but none of them ends within a line.
    inner_ends = sum(bool(_INNER_SENTENCE_END.search(line)) for line in continued)
    return 30 <= margin <= 130 and len(full) > 0.45 * len(continued) and inner_ends > 0.03 * len(continued)


def _lines_of(sample: str) -> list[str]:
    return [line.strip() for line in sample.strip().split("\n")]


def detect_layout(sample: str) -> str:
    lines = _lines_of(sample)
    if _is_hard_wrapped(lines):
        return "book"
    filled = [line for line in lines if line]
    # Blank lines part documents, unless they are so rare that they must be strays among many long lines.
    several_sentences = bool(filled) and statistics.mean(bool(_INNER_SENTENCE_END.search(x)) for x in filled) > 0.5
    if "" in lines and not (several_sentences and len(filled) > 200 * lines.count("")):
        return "blocks"
    return "lines" if several_sentences else "book"


def read_blocks(file: TextFile) -> Iterator[Document]:
    """A blank line ends a document; every other line is a sentence or a paragraph."""
    for filled, block in itertools.groupby((line for _, line in bounded_lines(file)), key=bool):
        if filled:
            yield from cut_documents(block)


def read_lines(file: TextFile) -> Iterator[Document]:
    """One document a line."""
    for _, parts in itertools.groupby(bounded_lines(file), key=lambda numbered: numbered[0]):
        yield from cut_documents(part for _, part in parts)


def _unwrap(lines: Iterator[str]) -> Iterator[str]:
    paragraph = ""
    for line in lines:
        paragraph = f"{paragraph} {line}"
        long_enough = len(paragraph) > (LONGEST_PARAGRAPH if not _SENTENCE_END.search(line) else _BOOK_DOCUMENT // 4)
        if not line or long_enough:
            yield paragraph
            paragraph = ""
    yield paragraph


def read_book(file: TextFile) -> Iterator[Document]:
    """One running text, cut at paragraphs into documents. Hard-wrapped lines are joined."""
    lines: Iterator[str] = (line for _, line in bounded_lines(file))
    if _is_hard_wrapped(_lines_of(file.head(SAMPLE_CHARACTERS))):
        lines = _unwrap(lines)
    return cut_documents(lines, _BOOK_DOCUMENT)
