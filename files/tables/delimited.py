"""CSV and TSV as people and spreadsheets save them: any separator, quoted or not, with or without a header."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bertforge.files.tables.records import TEXT_NAMES, Record, plain_name
from bertforge.files.text import LONGEST_RECORD, TOO_LONG, TextFile, stored_position

_SAMPLE_CHARACTERS = 1 << 20
_NO_SEPARATOR = "\x1f"  # for a table of one column
_KNOWN_NAMES = {plain_name(name) for name in (*TEXT_NAMES, "label", "id", "index", "title", "sentence1", "premise")}
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
csv.field_size_limit(LONGEST_RECORD)


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    first_line: int  # of the header, or of the first row if there is none
    header: list[str] | None
    width: int
    regularity: float  # the share of sampled rows that have that width

    @property
    def format(self) -> str:
        return "tsv" if self.separator == "\t" else "csv"

    @property
    def names(self) -> list[str]:
        """Unnamed and repeated columns go by their number, from 1."""
        header = self.header or [""] * self.width
        return [name if name and name not in header[:at] else str(at + 1) for at, name in enumerate(header)]


def _rows(lines: Iterable[str], separator: str, quoted: bool) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """(first line, cells) of the rows that are not empty."""
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = (line.rstrip(" \n") + "\n" for line in lines)  # a space after a closing quote would be an error
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=quoted)  # type: ignore[arg-type]
    while True:
        number = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, error
        else:
            if any(map(str.strip, cells)):
                yield number, cells


def _sample_rows(sample: str, separator: str, quoted: bool) -> list[tuple[int, list[str]]]:
    rows = _rows(io.StringIO(sample), separator, quoted)
    return [(number, [] if isinstance(cells, csv.Error) else cells) for number, cells in rows]


def _usual_width(rows: Sequence[tuple[int, list[str]]]) -> tuple[int, float]:
    widths = Counter(len(cells) for _, cells in rows if cells)
    width = max(widths, key=lambda width: (widths[width] + (width > 1), width), default=1)
    return width, widths[width] / max(len(rows), 1)


def _is_quoted(sample: str, separator: str) -> bool:
    """With tabs, quotes are ordinary characters, as in GLUE's files, unless all of them are as a spreadsheet's are."""
    if separator in ",;":
        return True
    edge = re.escape(separator)
    quoted_cell = re.compile(rf'(?<![^{edge}\n])"(?:[^"]++|"")*+(?:"(?![^{edge}\n])|\Z)')
    if '"' not in sample or '"' in quoted_cell.sub("", sample):
        return False
    # Two stray quotes can look like one cell of several lines.
    literal = _sample_rows(sample, separator, False)
    width, regularity = _usual_width(literal)
    return width == 1 or regularity < 1 or len(_sample_rows(sample, separator, True)) == len(literal)


def _is_header(cells: list[str], below: list[list[str]], expected: set[str]) -> bool:
    filled = [cell for cell in cells if cell]
    if any(len(cell) > 60 for cell in filled):
        return False
    # A label may happen to be "review", but it then recurs in its column.
    others = [[cell.strip() for cell in row] for row in below]
    recurs = [any(row != cells and row[at : at + 1] == [cell] for row in others) for at, cell in enumerate(cells)]
    own = [cell for cell, again in zip(cells, recurs, strict=True) if cell and not again]
    if any(plain_name(cell) in expected for cell in own if not _NUMBER.fullmatch(cell)):
        return True
    return own == filled and not any(_NUMBER.fullmatch(cell) or len(cell.split()) > 3 for cell in filled)


def _dialect(sample: str, separator: str, expected: set[str], literal_quotes: bool) -> Dialect:
    is_evident = separator != "\t" or '""' in sample or sample.startswith('"')
    quoted = _is_quoted(sample, separator) and (is_evident or not literal_quotes)
    rows = [row for row in _sample_rows(sample, separator, quoted) if not re.fullmatch("sep=.?", "".join(row[1]))]
    width, regularity = _usual_width(rows)
    # A title above the header fills fewer cells than it does. Above rows with no header, nothing is passed over.
    for at, (number, cells) in enumerate(rows[:12]):
        cells = [cell.strip() for cell in cells]
        is_named = any(plain_name(cell) in expected for cell in cells)
        filled = sum(map(bool, cells))
        if (is_named and (filled > 1 or len(cells) == width)) or (len(cells) >= width and filled > max(width / 2, 1)):
            if _is_header(cells, [cells for _, cells in rows[at + 1 : at + 200]], expected):
                below = rows[at:]
                share = sum(len(row) == len(cells) for _, row in below) / len(below)
                return Dialect(separator, quoted, number, cells, len(cells), share)
            if not is_named and len(cells) == width and filled > width * 0.75:
                break
    return Dialect(separator, quoted, rows[0][0] if rows else 1, None, width, regularity)


def sniff(file: TextFile, names: Iterable[str] = (), literal_quotes: bool = False) -> Dialect:
    """`names` help to tell the header. With `literal_quotes`, a TSV must show clearly that it is quoted."""
    sample = file.head(_SAMPLE_CHARACTERS)
    if len(sample) >= _SAMPLE_CHARACTERS - 100:
        sample = sample[: sample.rfind("\n") + 1] or sample
    expected = _KNOWN_NAMES | {plain_name(name) for name in names}
    stated = re.match('"?sep=(.)"?\n', sample)
    separators = stated[1] if stated else [mark for mark in "\t,;|" if mark in sample]
    single = _dialect(sample, _NO_SEPARATOR, expected, literal_quotes)
    dialects = [one for mark in separators if (one := _dialect(sample, mark, expected, literal_quotes)).width > 1]

    def merit(one: Dialect) -> tuple[bool, float, bool]:
        is_named = any(plain_name(name) in expected for name in one.header or ())
        return is_named, round(one.regularity, 1), one.header is not None

    best = max(dialects, key=merit, default=single)
    if merit(best)[0] and not (single.header and single.first_line < best.first_line):
        return best
    return single if single.header or best.regularity < 0.7 else best


def _problem(cells: list[str], dialect: Dialect) -> str | None:
    needed = max((at + 1 for at, name in enumerate(dialect.header or "x" * dialect.width) if name), default=0)
    if len(cells) >= needed and not any(map(str.strip, cells[dialect.width :])):
        return None
    return f"the row has {len(cells)} cells, not {dialect.width}. Mend its separators and quotes, or remove it."


def read_delimited(file: TextFile, dialect: Dialect) -> Iterator[Record]:
    names = dialect.names
    with file.stream() as stream:

        def lines() -> Iterator[str]:
            for number in itertools.count(1):
                if len(line := stream.readline(LONGEST_RECORD)) == LONGEST_RECORD:
                    raise file.error(number, TOO_LONG)
                if not line:
                    return
                yield line.lstrip("\ufeff") if number >= dialect.first_line else "\n"

        for number, cells in _rows(lines(), dialect.separator, dialect.quoted):
            if isinstance(cells, csv.Error):
                yield Record(number, {}, f'the row is broken ({cells}). Close its quotes, and write "" inside them.')
            elif not (dialect.header and len(cells[0]) < 100 and [cell.strip() for cell in cells] == dialect.header):
                problem = file.undecoded("".join(cells)) or _problem(cells, dialect)
                yield Record(number, dict(zip(names, cells, strict=False)), problem, stored_position(stream))
