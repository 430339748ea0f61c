"""The texts in a task's file: every field of every record by itself, with no need to know which task it is."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from bertforge.files.stores import Location
from bertforge.files.tables import delimited
from bertforge.files.tables.columnar import detect_columnar
from bertforge.files.tables.formats import is_named_as_table, open_table
from bertforge.files.tables.json_records import detect_json
from bertforge.files.tables.json_scanner import Scanner
from bertforge.files.tables.records import TableOptions
from bertforge.files.text import TextFile
from bertforge.preprocessing.tokenizer.unspaced import HAN, KANA, SCRIPTS

_PHRASE = re.compile(rf"\S\s+\S+\s+\S|[{HAN}{KANA}{SCRIPTS}]{{8}}")  # more than a token, which may have one space
_COUNTER = re.compile(r"\d+([-.]\d+)?")
_COMMENT = re.compile(r"#(\s|$|begin |end )|-DOCSTART-")  # a hashtag is a word
_LINES_JUDGED = 3000
# A header is read as a row: its names are too short to be looked for, and so nothing has to be guessed.
_OPTIONS = TableOptions(header="none", literal_quotes=True)


def _are_tokens(values: Sequence[Any]) -> bool:
    """As opposed to a list of answers, say."""
    if not all(isinstance(value, str) for value in values) or any(map(_PHRASE.search, values)):
        return False
    return 2 * sum(" " in value.strip() for value in values) < len(values)


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += [" ".join(value)] if _are_tokens(value) else value


def _json_texts(file: TextFile) -> Iterator[str]:
    """Of a document or of JSON lines. A table would lack what lies beside the main list of records."""
    scanner = Scanner(file)
    while scanner.peek():
        line = scanner.line
        value, problem = scanner.value()
        if problem:
            raise file.error(line, problem)
        yield from _strings(value)


def _columnar_texts(path: Location) -> Iterator[str]:
    for record in open_table(path, _OPTIONS).records:
        yield from _strings(record.fields)


def _delimited_texts(file: TextFile) -> Iterator[str]:
    """A row may have any number of cells, as some of GLUE's do."""
    for number, cells, error in delimited.sniff(file, _OPTIONS).rows(file.lines()):
        if error:
            raise file.error(number, f'the row is broken ({error}). Close its quotes, and write "" inside them.')
        yield from cells


def _cells(line: str) -> list[str]:
    return line.strip().split("\t") if "\t" in line.strip() else line.split()


def _word_column(file: TextFile) -> int | None:
    """Of a CoNLL file, which has a token a line and a blank line after each sentence. None for any other file."""
    lines = file.start.split("\n", _LINES_JUDGED)[:_LINES_JUDGED]
    rows = [_cells(line) for line in lines if line.strip() and not _COMMENT.match(line)]
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    even = [cells for cells in rows if len(cells) == width and not any(map(_PHRASE.search, cells))]
    if len(even) < max(0.9 * len(rows), 4) or ".csv" in map(str.lower, file.path.suffixes):
        return None
    columns = [set(column) for column in zip(*even, strict=True)]
    variety = [sum(not _COUNTER.fullmatch(cell) for cell in column) for column in columns]
    # Sentences can be of one length by design, but then no column is a counter or a set of tags.
    has_tags = any(len(column) <= len(even) / 2 for column in columns[1:]) or not variety[0]
    has_breaks = 0 < sum(not line.strip() for line in lines[:-1]) <= len(rows) / 2
    is_conll = width == 1 or (has_tags and (has_breaks or width <= 4 or "\t" in file.start))
    return variety.index(max(variety)) if is_conll else None


def _conll_texts(file: TextFile, column: int) -> Iterator[str]:
    lines = (line for _, line in file.lines())
    for is_sentence, group in itertools.groupby(lines, key=lambda line: bool(line.strip())):
        own = list(group) if is_sentence else []
        if written := next((line for line in own if line.startswith("# text =")), None):
            yield written.partition("=")[2]  # CoNLL-U's words need not be spelt as they were written
        elif own:
            rows = [_cells(line) for line in own if not _COMMENT.match(line)]
            rows = [cells for cells in rows if not (column and re.fullmatch(r"\d+[-.]\d+", cells[0]))]
            yield " ".join(cells[column] for cells in rows if len(cells) > column)


def texts_in(path: Location) -> Iterator[str]:
    if detect_columnar(path):
        return _columnar_texts(path)
    file = TextFile(path)
    if detect_json(file):
        return _json_texts(file)
    if (column := _word_column(file)) is not None:
        return _conll_texts(file, column)
    if is_named_as_table(path):
        return _delimited_texts(file)
    return (cell for _, line in file.lines() for cell in line.split("\t"))
