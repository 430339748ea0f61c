"""Plain text, in its three usual layouts."""

import itertools
import re
import statistics
from collections.abc import Iterator

from bertforge.files.text import TextFile
from bertforge.preprocessing.readers import gutenberg
from bertforge.preprocessing.readers.documents import LONGEST_PARAGRAPH, Document, cut_documents
from bertforge.preprocessing.readers.sections import SAMPLE_CHARACTERS, Layout, ReadOptions, Section, cut_text

_BLANK_LINE = r"\n[^\S\n]{0,150}\n"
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
    if gutenberg.START.search(sample) or _is_hard_wrapped(lines):
        return "book"
    filled = [line for line in lines if line]
    if len(re.findall(r"(?m)^(\t|  |\u3000)", sample)) > 0.8 * len(filled) > 8:
        return "book"  # its paragraphs are indented
    # Blank lines part documents, unless they are so rare that they must be strays among many long lines.
    several_sentences = bool(filled) and statistics.mean(bool(_INNER_SENTENCE_END.search(x)) for x in filled) > 0.5
    if "" in lines and not (several_sentences and len(filled) > 200 * lines.count("")):
        return "blocks"
    return "lines" if several_sentences else "book"


def cut_blocks(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return cut_text(file, Layout(file.path, "blocks", file.encoding), _BLANK_LINE, whole_records=False)


def parse_blocks(section: Section) -> Iterator[Document]:
    """A blank line ends a document; every other line is a sentence or a paragraph."""
    for filled, block in itertools.groupby(_lines_of(section.text), key=bool):
        if filled:
            yield from cut_documents(block)


def cut_lines(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return cut_text(file, Layout(file.path, "lines", file.encoding), "\n", whole_records=False)


def parse_lines(section: Section) -> Iterator[Document]:
    """One document a line."""
    for line in filter(None, _lines_of(section.text)):
        yield from cut_documents([line])


def _unwrap(lines: list[str]) -> Iterator[str]:
    paragraph = ""
    for line in lines:
        paragraph = f"{paragraph} {line}"
        long_enough = len(paragraph) > (LONGEST_PARAGRAPH if not _SENTENCE_END.search(line) else _BOOK_DOCUMENT // 4)
        if not line or long_enough:
            yield paragraph
            paragraph = ""
    yield paragraph


def cut_book(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    sample = file.head(SAMPLE_CHARACTERS)
    without_licence = gutenberg.BookFilter() if gutenberg.START.search(sample) else None
    is_wrapped = bool(without_licence) or _is_hard_wrapped(_lines_of(sample))
    layout = Layout(file.path, "book", file.encoding, details=is_wrapped)
    for section in cut_text(file, layout, _BLANK_LINE, whole_records=False):
        if without_licence:
            size, section.text = len(section.text), without_licence(section.text)
            section.dropped[gutenberg.DROPPED] += max(size - len(section.text), 0)
        yield section


def book_documents(text: str, is_wrapped: bool) -> Iterator[Document]:
    """One running text, cut at paragraphs into documents. Hard-wrapped lines are joined."""
    lines = _lines_of(text)
    return filter(None, cut_documents(_unwrap(lines) if is_wrapped else lines, _BOOK_DOCUMENT))


def parse_book(section: Section) -> Iterator[Document]:
    return book_documents(section.text, section.layout.details)
