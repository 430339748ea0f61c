"""Finding the header of a CSV or TSV file, by how each of its first rows differs from the rows below."""

import re
from collections.abc import Collection, Sequence

from bertforge.files.errors import UnclearError
from bertforge.files.tables.records import TEXT_NAMES, TableOptions, listed, plain_name
from bertforge.files.text import TextFile

Row = tuple[int, list[str]]  # its first line, and its cells
ROWS_SEARCHED = 20
_USUAL_NAMES = (*TEXT_NAMES, "label", "id", "index", "title", "comment", "sentence1", "premise")


def expected_names(options: TableOptions) -> set[str]:
    return {plain_name(name) for name in (*_USUAL_NAMES, *options.names) if not name.isdecimal()}


def _shape(cell: str) -> tuple[bool, ...]:
    """Empty for a sentence."""
    words = cell.split()
    if len(words) > 3 or (len(cell.encode()) > 30 and (len(words) > 1 or not cell.isascii())):
        return ()
    return any(map(str.isdigit, cell)), any(map(str.isalpha, cell)), cell[0].isupper()


def _vote(cell: str, column: Collection[str], expected: set[str]) -> int:
    """Above 0 if the cell looks like the name of that column, and below 0 if it looks like one of its values."""
    if cell in column:
        return -2  # even if it is "review"
    if plain_name(cell) in expected:
        return 2
    shape, shapes = _shape(cell), set(map(_shape, column))
    if shape and expected & set(re.findall(r"[a-z]+", cell.lower())) and cell[-1].isalnum():
        return 1
    if shape in shapes or not column:
        return -1 if not shape or shape[0] else 0  # a word may be a name as well as a rare label
    return 0 if shape and " " in cell and () in shapes else 1  # and a few words may be a short text


def find_header(file: TextFile, rows: Sequence[Row], width: int, options: TableOptions) -> Row | None:
    """`width` is the number of cells that most rows have."""
    if options.header.isdecimal():
        if told := next((row for row in rows if row[0] == int(options.header)), None):
            return told
        raise UnclearError(f"{file.path}: header={options.header}, but no row starts on that line. Name the right one.")
    expected, header, votes = expected_names(options), None, list[tuple[int, Row]]()
    for at, (number, cells) in enumerate(rows[:ROWS_SEARCHED] if options.header == "auto" else ()):
        filled = sum(map(bool, cells))
        is_named = len(cells) == width and any(plain_name(cell) in expected for cell in cells)
        if filled < min(2, width) and not is_named:
            continue  # a title
        below = [row for _, row in rows[at + 1 : at + 200] if row != cells]
        shift = int(has_row_names(cells, below))
        columns = [{row[place] for row in below if any(row[place : place + 1])} for place in range(len(cells) + 1)]
        vote = sum(_vote(cell, column, expected) for cell, column in zip(cells, columns[shift:], strict=False) if cell)
        # Facts about the table may stand above it, but to pass them over takes better proof.
        needed = 1 if not votes else 2 if min(votes)[0] >= 0 else 3
        if vote >= needed and not (header and (header[1] == cells or filled < sum(map(bool, header[1])))):
            header = number, cells
        votes.append((vote, (number, cells)))
    if not header and len(votes) > 1 and votes[0][0] == 0:
        number, cells = votes[0][1]
        raise UnclearError(
            f"{file.path}, line {number}: {listed(cells)} could be the header or the first row. "
            f"Set header={number} or header=none."
        )
    return header


def has_row_names(header: list[str], below: Sequence[list[str]]) -> bool:
    """R writes each row's name in front of it, and gives that column no place in the header."""
    names = {row[0] for row in below if len(row) == len(header) + 1 and row[-1] and " " not in row[0]}
    return len(names) > max(0.7 * len(below), 1)
