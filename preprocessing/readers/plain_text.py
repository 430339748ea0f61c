"""Plain text, in its three usual layouts."""

import itertools
import re
import statistics
from collections.abc import Iterator

from bertforge.files.tables.records import visible_length
from bertforge.files.text import TextFile
from bertforge.preprocessing.readers import gutenberg
from bertforge.preprocessing.readers.documents import CHAPTER, LONGEST_PARAGRAPH, Document, cut_documents
from bertforge.preprocessing.readers.sections import SAMPLE_CHARACTERS, Layout, ReadOptions, Section, cut_text

_BLANK_LINE = r"\n[^\S\n]{0,150}\n"
_LONGEST_USUAL_PARAGRAPH = 2000  # characters, on average
_SENTENCE_END = re.compile(r"[.!?:。！？…|][\"'”’»)\]」]*$")
_INNER_SENTENCE_END = re.compile(r"[.!?](?:(?<=\w\w.)|(?<=\w\w .))[\"'”’»)]? +\S|[。！？][^”」]")
_TITLE = re.compile(r"\s*([^\n]{0,99}[^\s.。] *\n){1,3}\s*\n")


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
    if gutenberg.has_start_mark(sample) or _is_hard_wrapped(lines):
        return "book"
    filled = [line for line in lines if line]
    if len(re.findall(r"(?m)^(\t|  |\u3000)", sample)) > 0.8 * len(filled) > 8:
        return "book"  # its paragraphs are indented
    # Blank lines part documents, unless one follows a title, or they are strays among lines that are documents.
    if (title := _TITLE.match(sample)) and "" not in (below := _lines_of(sample[title.end() :])) and len(below) > 3:
        lines = filled = below
    several_sentences = bool(filled) and statistics.mean(bool(_INNER_SENTENCE_END.search(x)) for x in filled) > 0.5
    are_strays = len(filled) > 200 * lines.count("") or len(sample) > _LONGEST_USUAL_PARAGRAPH * len(filled)
    if "" in lines and not (several_sentences and are_strays):
        return "blocks"
    return "lines" if several_sentences else "book"


def cut_blocks(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return cut_text(file, Layout(str(file.path), "blocks", file.encoding), _BLANK_LINE, whole_records=False)


def parse_blocks(section: Section) -> Iterator[Document]:
    """A blank line ends a document; every other line is a sentence or a paragraph."""
    number = section.first_line
    for filled, group in itertools.groupby(section.text.split("\n"), key=lambda line: bool(line.strip())):
        block = list(group)
        if filled:
            yield from cut_documents(block, id=section.id_at(number))
        number += len(block)


def cut_lines(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return cut_text(file, Layout(str(file.path), "lines", file.encoding), "\n", whole_records=False)


def parse_lines(section: Section) -> Iterator[Document]:
    """One document a line."""
    for number, line in enumerate(section.text.split("\n"), section.first_line):
        if line := line.strip():
            yield from cut_documents([line], id=section.id_at(number))


def _unwrap(text: str) -> str:
    paragraphs, paragraph = [], ""
    for line in _lines_of(text):
        paragraph = f"{paragraph} {line}"
        long_enough = len(paragraph) > LONGEST_PARAGRAPH or (
            len(paragraph) > CHAPTER // 4 and _SENTENCE_END.search(line)
        )
        if not line or long_enough:
            paragraphs.append(f"{paragraph}\n" if paragraph.strip() and not line else paragraph)  # with its blank line
            paragraph = ""
    return "\n".join([*paragraphs, paragraph])


def cut_book(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    sample = file.start[:SAMPLE_CHARACTERS]
    without_licence = gutenberg.BookFilter() if gutenberg.has_start_mark(sample) else None
    is_wrapped = bool(without_licence) or _is_hard_wrapped(_lines_of(sample))
    layout = Layout(str(file.path), "book", file.encoding, details=is_wrapped)
    for section in cut_text(file, layout, _BLANK_LINE, whole_records=False):
        if without_licence:
            whole, section.clean = section.text, options.clean
            section.text = section.change("gutenberg", without_licence, whole)
            section.dropped[gutenberg.DROPPED] += max(len(whole) - len(section.text), 0)
            section.unread[gutenberg.DROPPED] += visible_length(whole) - visible_length(section.text)
        yield section


def book_documents(section: Section, text: str, is_wrapped: bool, id: str, url: str = "") -> Iterator[Document]:
    """One running text, cut at paragraphs into documents."""
    text = section.change("wrapping", _unwrap, text) if is_wrapped else text
    return filter(None, cut_documents(_lines_of(text) if is_wrapped else text.split("\n"), section.chapter, id, url))


def parse_book(section: Section) -> Iterator[Document]:
    return book_documents(section, section.text, section.layout.details, section.id_at(section.first_line))
