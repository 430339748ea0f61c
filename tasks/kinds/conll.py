"""CoNLL and CoNLL-U files as tables: a record for each word, and an empty one after each sentence."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from bertforge.files.errors import UserError
from bertforge.files.tables.records import Record, Table, plain_name
from bertforge.files.text import TextFile
from bertforge.tasks.kinds import entities
from bertforge.tasks.settings import TextSettings

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_COUNTER = re.compile(r"\d+([-.]\d+)?")


def _cells(line: str) -> list[str]:
    line = line.strip(" \t")
    return [cell.strip(" ") for cell in re.split("\t+" if "\t" in line else " +", line)] if line.strip() else []


def _is_conll(lines: list[str], rows: list[list[str]], width: int, labelled: bool) -> bool:
    def most(tests: Iterator[bool]) -> bool:
        return sum(tests) > 0.6 * len(lines)

    if most("\t" in line.strip() for line in lines):
        return not most(any(cell.count(" ") > 1 for cell in cells) for cells in rows)  # or a row is a sentence
    if most(bool(re.search(r"[^\s\d][,;]\S|^[,;]|\d[,;][^\s\d]", line)) for line in lines):
        return False  # CSV
    if most(len(cells) > 1 and all(len(cell) > 1 and cell[-1] in ",;" for cell in cells[:-1]) for cells in rows):
        return False  # CSV with a space after each comma
    last = {cells[-1] for cells in rows}
    has_tags = labelled or entities.are_entities(last) or last <= entities.OUTSIDE or len(last) < len(rows) / 4
    return most(len(cells) == width for cells in rows) and (width == 1 or has_tags)


def _header(file: TextFile, told: str, known: Collection[str], width: int) -> tuple[int, list[str]]:
    """(its line, its names), or (0, none). Words can be anything, so it must have usual names for two columns."""
    first = [(number, _cells(line)) for number, line in enumerate(file.start.split("\n", 50)[:50], 1) if line.strip()]
    usual = set(map(plain_name, known))
    for at, (number, cells) in enumerate(first):
        is_named = at < 3 and len(cells) == width and sum(plain_name(cell) in usual for cell in cells) >= min(2, width)
        if is_named if told == "auto" else told == str(number):
            return number, cells
    if told not in ("auto", "none"):
        raise UserError(f"{file.path}: header={told}, but that is none of its first lines. Name one, or none.")
    return 0, []


def open_conll(file: TextFile, settings: TextSettings, known: Collection[str], labelled: bool) -> Table | None:
    """None if the file is laid out in another way. `known` are the usual names of columns."""
    lines = [line for line in file.start.split("\n", 3000)[:3000] if line.strip() and line[0] != "#"]
    rows = list(map(_cells, lines))
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    if settings.separator not in ("auto", "tab") or not _is_conll(lines, rows, width, labelled):
        return None
    is_numbered = width > 1 and sum(bool(_COUNTER.fullmatch(cells[0])) for cells in rows) > 0.9 * len(rows)
    is_conllu = is_numbered and width >= len(_CONLLU)
    header_line, header = _header(file, settings.header, known, width)
    given = header if len(header) == width else _CONLLU if is_conllu else ()
    names = [*given, *map(str, range(len(given) + 1, width + 1))]
    table = Table(file.path, "CoNLL-U" if is_conllu else "CoNLL", file)

    def records() -> Iterator[Record]:
        in_sentence = False
        for number, line in file.unchecked_lines():
            cells = _cells(line)
            # Elsewhere, "#" is a word.
            is_comment = line[:1] == "#" and (is_numbered or (not in_sentence and (len(cells) != width or "=" in line)))
            if number <= header_line or (cells and cells == header and not in_sentence):
                table.left_out["lines above the header"] += bool(cells) and number < header_line
            elif not cells or cells[0] == "-DOCSTART-":
                yield Record(number, {})
                in_sentence = False
            elif is_comment:
                table.left_out["comment lines"] += 1
            elif is_conllu and len(cells) == width and not cells[0].isdecimal():
                table.left_out["lines such as 1-2 or 8.1, which are no words of their own"] += 1
            else:
                problem = f"the line has {len(cells)} columns, not {width}. Mend it." if len(cells) != width else None
                yield Record(number, dict(zip(names, cells, strict=False)), problem or file.undecoded(line))
                in_sentence = True

    table.records = records()
    return table
