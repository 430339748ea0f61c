"""CSV and TSV as people and spreadsheets save them: any separator, quoted or not, with or without a header."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from bertforge.files.tables import headers
from bertforge.files.tables.records import SEPARATORS, Record, Table, TableOptions, plain_name, prose_sizes
from bertforge.files.text import LONGEST_RECORD, TextFile

ABOVE_HEADER = "lines above the header"
_SAMPLE_ROWS = 1000
csv.field_size_limit(LONGEST_RECORD)


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    padded: bool  # a space follows each separator
    header: headers.Row | None = None
    names: tuple[str, ...] = ()  # empty for a column that has none
    regularity: float = 0  # the share of the first rows that have the usual width

    def rows(self, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, list[str], csv.Error | None]]:
        """(first line, cells, what broke it). A quote that never closes costs its own line, and not those after it."""
        taken: list[tuple[int, str]] = []
        again: deque[tuple[int, str]] = deque()

        def feed() -> Iterator[str]:
            while entry := again.popleft() if again else next(lines, None):
                taken.append(entry)
                line, stripped = entry[1], entry[1].rstrip(" ")
                if stripped != line and stripped.endswith('"') and line.count('"') % 2 == (len(taken) > 1):
                    line = stripped  # a space after a closing quote would be an error
                yield line + "\n"

        style: dict[str, Any] = {"delimiter": self.separator, "skipinitialspace": self.padded, "strict": True}
        while True:
            try:
                for cells in csv.reader(feed(), quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE, **style):
                    yield taken[0][0], cells, None
                    taken.clear()
                return
            except csv.Error as error:
                before, quote, _ = re.sub(r'(?<=[^,;|\t"])""', "", taken[-1][1]).partition('"')
                if not quote or before.rstrip(" ")[-1:] in ("", self.separator):  # it ran on into another row
                    again.extendleft(reversed(taken[1:]))
                    del taken[1:]
                yield taken[0][0], [line for _, line in taken], error
                taken.clear()


def _sample_rows(file: TextFile, dialect: Dialect) -> list[headers.Row]:
    lines, rows = file.start.split("\n"), []
    for number, cells, error in itertools.islice(dialect.rows(enumerate(lines, 1)), _SAMPLE_ROWS):
        if error and file.is_cut and "end of data" in str(error):
            break
        if not error and "".join(cells).strip() and not re.fullmatch("sep=.?", "".join(cells)):
            rows.append((number, [cell.strip() for cell in cells]))
    return rows


def _is_quoted(sample: str, separator: str, literal_quotes: bool) -> bool:
    """With tabs, quotes are ordinary characters, as in GLUE's files, unless they stand as a spreadsheet's do."""
    if separator in ",;":
        return True
    edge = re.escape(separator)
    quoted_cell = re.compile(rf'(?<![^{edge}\n])"(?:[^"]++|"")*+(?:"(?![^{edge}\n])|\Z)')
    cells = quoted_cell.findall(sample)
    strays = sum('"' in line for line in quoted_cell.sub("", sample).split("\n"))
    proof = len(cells) + 2 * sum('""' in cell[1:-1] for cell in cells)  # a few broken rows must not outweigh it
    if proof <= 2 * strays or (literal_quotes and '""' not in sample and not sample.startswith('"')):
        return False
    # Two stray quotes can look like one cell of several lines, but every line then has as many separators.
    is_even = len({line.count(separator) for line in sample.split("\n")[:-1] if line.strip()}) == 1
    return sample.startswith('"') or not (is_even and any("\n" in cell and separator in cell for cell in cells))


def _dialect(file: TextFile, separator: str, options: TableOptions) -> Dialect:
    sample = file.start[: 1 << 20]
    quoted = _is_quoted(sample, separator, options.literal_quotes)
    return Dialect(separator, quoted, quoted and sample.count(f"{separator} ") > 0.8 * sample.count(separator))


def _makes_a_table(file: TextFile, dialect: Dialect) -> bool:
    """Prose has commas too, but unevenly, or with a space after each and with no column of ids or labels."""
    rows = [cells for _, cells in _sample_rows(file, dialect)]
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)
    columns = zip(*(cells for cells in rows if len(cells) == width), strict=True)
    is_prose = dialect.padded and all(any(" " in cell for cell in column[1:]) for column in columns)
    return width > 1 and count >= 0.6 * len(rows) and not is_prose


def _guess_dialect(file: TextFile, options: TableOptions) -> Dialect:
    """Of the separators that part a header's names, or else that make a table, the one with the evenest rows."""
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    sample, expected = file.start[: 1 << 15], headers.expected_names(options)
    first = sample.strip().split("\n")[: headers.ROWS_SEARCHED]

    def parts_names(mark: str) -> bool:
        cells = (cell.strip('" ') for line in first if mark in line for cell in line.split(mark))
        return plain_name(first[0].strip('"')) not in expected and not expected.isdisjoint(map(plain_name, cells))

    dialects = [_dialect(file, mark, options) for mark in "\t;,|" if mark in sample]
    tables = [one for one in dialects if _makes_a_table(file, one)]
    named = [one for one in dialects if parts_names(one.separator)]
    return max(
        [one for one in named if one in tables] or tables or named or [_dialect(file, SEPARATORS["none"], options)],
        key=lambda one: pattern_score(sample, SimpleDialect(one.separator, '"' * one.quoted, "")),
    )


def sniff(file: TextFile, options: TableOptions) -> Dialect:
    stated = re.match('"?sep=(.)"?\n', file.start)
    separator = SEPARATORS.get(options.separator) or (stated and stated[1])
    dialect = _dialect(file, separator, options) if separator else _guess_dialect(file, options)
    rows = _sample_rows(file, dialect)
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda width: (widths[width] + (width > 1), width), default=1)
    regularity, names = widths[width] / max(len(rows), 1), [""] * width
    if header := headers.find_header(file, rows, width, options):
        below = [cells for number, cells in rows if number > header[0]]
        names = [""] * headers.has_row_names(header[1], below) + header[1]
    return replace(dialect, header=header, names=tuple(names), regularity=regularity)


def read_delimited(table: Table, file: TextFile, dialect: Dialect) -> Iterator[Record]:
    """Unnamed and repeated columns go by their number, from 1."""
    given, (header_line, header) = dialect.names, dialect.header or (0, None)
    names = [name if name and name not in given[:at] else str(at + 1) for at, name in enumerate(given)]
    needed = max((at + 1 for at, name in enumerate(given) if name), default=len(names))

    def lines() -> Iterator[tuple[int, str]]:
        for number, line in file.unchecked_lines():
            if number >= header_line and not (number == 1 and re.fullmatch('"?sep=."?', line)):
                yield number, line
            elif line.strip(' "' + dialect.separator):
                table.left_out[ABOVE_HEADER] += 1
                table.unread += prose_sizes([line], ABOVE_HEADER)

    for number, cells, error in dialect.rows(lines()):
        table.position, text = file.position, "".join(cells)
        if error:
            yield Record(
                number, {"": text}, f'the row is broken ({error}). Close its quotes, and write "" inside them.'
            )
        elif not text.strip() and (cells != [""] or len(names) > 1):  # "" is the empty text of a one-column table
            table.left_out["empty rows"] += 1
        elif header and len(cells[0]) < 200 and [cell.strip() for cell in cells] == header:
            table.left_out["repeats of the header"] += number > header_line
        elif len(cells) < needed or "".join(cells[len(names) :]).strip():
            cause = f"the row has {len(cells)} cells, not {len(names)}"
            yield Record(number, {"": text}, f"{cause}. Mend its separators and quotes, or set separator=.")
        else:
            yield Record(number, dict(zip(names, cells, strict=False)), file.undecoded(text))
