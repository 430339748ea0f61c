"""Records from JSON lines, and from JSON documents, wherever in them the records lie."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from bertforge.files.tables.json_scanner import DECODER, STRING, Scanner, describe
from bertforge.files.tables.records import TEXT_NAMES, Record, Table, TableOptions, find_name, prose_sizes, split_named
from bertforge.files.text import TextFile

Place = tuple[str, ...]  # the keys that lead to a value
_OUTLINED_MEMBERS, _OUTLINED_LEVELS = 100, 3
_LONGEST_FACT = 40  # characters, of what a document says about its records, such as their topic


def detect_json(file: TextFile) -> str | None:
    """The format, jsonl or json; None for anything else."""
    start, suffixes = file.start.lstrip(), {suffix.lower() for suffix in file.path.suffixes}
    lines = [line.strip() for line in start.split("\n", 50)[:50] if line.strip()][:5]
    # Look past the first line, so that a broken or foreign one gets an error and not a change of format.
    objects = sum(bool(re.match(r"""\{\s*["']""", line)) and line.endswith("}") for line in lines)
    if objects >= 2 and start[0] != "[" and not any(line.endswith((",", "[")) for line in lines[:2]):
        return "jsonl"
    is_document = re.match(rf'\[\s*(\[\s*)?(\{{\s*"|{STRING}\s*[,\]])|\{{\s*\n\s*"', start)
    if suffixes & {".jsonl", ".ndjson"} and not is_document:
        return "jsonl"
    if is_document or re.match(r'\{\s*"', start):
        return "json"
    return ("json" if start.startswith("[") else "jsonl") if ".json" in suffixes else None


def _record(number: int, value: Any, problem: str | None = None) -> Record:
    if isinstance(value, str):
        value = {"text": value}
    elif isinstance(value, list):  # a row with no names, or one text in parts
        is_text = all(isinstance(part, str) and " " in part for part in value)
        value = {"text": value} if is_text else {str(at): cell for at, cell in enumerate(value, 1)}
    elif not isinstance(value, dict):
        value, problem = {}, 'expected an object such as {"text": "..."}. Mend or remove it.'
    return Record(number, value, problem)


def parse_json_line(number: int, line: str) -> Record:
    try:
        return _record(number, DECODER.decode(line))
    except (ValueError, RecursionError) as error:
        return Record(number, {"": line}, describe(error))


def read_json_lines(file: TextFile) -> Iterator[Record]:
    for number, line in file.unchecked_lines():
        if line.strip():
            problem = file.undecoded(line)
            yield Record(number, {}, problem) if problem else parse_json_line(number, line)


def _outline(scanner: Scanner, lengths: set[int], level: int = 0) -> Any:
    """The next value, with only the first members of its lists and objects. `lengths` gets those of its own members."""
    opening, kept, count = scanner.peek(), dict[Any, Any](), 0
    if opening not in ("[", "{") or level == _OUTLINED_LEVELS:
        return scanner.value()[0]
    for key in scanner.members():
        # A numbered member is a record or a cell, and is read whole so that a broken one can be passed.
        is_whole = opening == "[" or key.isdecimal() or len(kept) == _OUTLINED_MEMBERS
        value, problem = scanner.value() if is_whole else (_outline(scanner, lengths, level + 1), None)
        if len(kept) < _OUTLINED_MEMBERS and not problem:
            kept[key if opening == "{" else len(kept)] = value
        count += 1
    if level == 1:
        lengths.add(count)
    return kept if opening == "{" else list(kept.values())


def _rows_of_columns(value: dict[str, Any]) -> list[dict[str, Any]] | None:
    """As pandas and `datasets` write a table: a list or a numbered object for each column, or names beside rows."""
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        is_even = all(isinstance(row, list) and len(row) == len(value["columns"]) for row in value["data"])
        return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in value["data"]] if is_even else None
    if len(value) < 2 or all(map(split_named, value)):
        return None
    if all(isinstance(cells, list) and not isinstance(next(iter(cells), {}), dict) for cells in value.values()):
        value = {name: dict(enumerate(cells)) for name, cells in value.items()}
    rows = next(iter(value.values()))
    if not all(isinstance(cells, dict) and cells.keys() == rows.keys() for cells in value.values()) or not rows:
        return None
    if not all(str(row).isdecimal() for row in rows) or any(isinstance(cell, dict) for cell in rows.values()):
        return None
    return [{name: cells[row] for name, cells in value.items()} for row in rows]


def _collections(value: Any, place: Place = ()) -> Iterator[tuple[Place, list[Any]]]:
    """The lists of records in an outline, and the objects that have a record under each key."""
    if isinstance(value, list) and value:
        yield place, value
    elif isinstance(value, dict) and value:
        members = list(value.values())
        shapes = Counter(tuple(one)[:1] if isinstance(one, dict) else type(one) for one in members)
        shape, count = shapes.most_common(1)[0]
        is_numbered = all(map(str.isdecimal, value)) or (count > 20 and count == len(members))
        if is_numbered or (isinstance(shape, tuple) and count > max(0.8 * len(members), 1)):
            yield place, members
        elif len(place) < _OUTLINED_LEVELS - 1:
            for key, inner in value.items():
                yield from _collections(inner, (*place, key))


def _record_places(outline: dict[str, Any], options: TableOptions) -> list[Place]:
    """The collection with the most prose, and those like it. None if the document is itself one record."""
    own = [key for name in (*options.names, *TEXT_NAMES) if len(outline) > 1 and (key := find_name(outline, name))]
    if any(prose_sizes([outline[key]], key)[key] > _LONGEST_FACT for key in own):
        return []
    found = dict(_collections(outline))
    told = {key for name in options.names for key in name.split(".")[:-1]}
    named = {place: records for place, records in found.items() if told & {*place}}
    found = named or found
    sizes = {place: prose_sizes(records).total() for place, records in found.items()}
    if not found or (not named and 2 * sum(sizes.values()) < prose_sizes([outline]).total()):
        return []
    richest = max(found, key=lambda place: (sizes[place], len(found[place])))
    prose = {place: prose_sizes(found[place]) for place in found}
    main = max(prose[richest], key=prose[richest].__getitem__, default=None)
    return [place for place in found if place == richest or main in prose[place]]


def _read_places(table: Table, scanner: Scanner, wanted: list[Place], place: Place = ()) -> Iterator[Record]:
    opening, name = scanner.peek(), ".".join(place)
    if place in wanted and opening in ("[", "{"):
        for _ in scanner.members():
            yield _record(scanner.line, *scanner.value())
    elif opening == "{" and any(one[: len(place)] == place for one in wanted):
        for key in scanner.members():
            yield from _read_places(table, scanner, wanted, (*place, key))
    elif opening == "[" and place:
        for _ in scanner.members():
            if place[-1] in table.parts:  # another split, which is read by itself
                scanner.value()
                continue
            table.left_out[f'entries of "{name[:40]}"'] += 1
            table.unread += prose_sizes([scanner.value()[0]], name)
    elif place:
        table.unread += prose_sizes([scanner.value()[0]], name)
    else:
        yield _record(scanner.line, *scanner.value())


def read_json_document(table: Table, file: TextFile, options: TableOptions) -> Iterator[Record]:
    """A list is its records. An object is looked through once first, as they may lie anywhere in it."""
    survey, lengths, places, is_columns = Scanner(file), set[int](), list[Place](), False
    if survey.peek() == "{" and (outline := _outline(survey, lengths)) and not survey.peek():
        is_columns = (len(lengths) == 1 or "columns" in outline) and _rows_of_columns(outline) is not None
        places = [] if is_columns else _record_places(outline, options)
    table.parts = tuple(place[-1] for place in places if place)
    wanted = [place for place in places if options.part in (None, *place[-1:])]

    def records(scanner: Scanner) -> Iterator[Record]:
        while opening := scanner.peek():
            for record in _read_places(table, scanner, [()] if opening == "[" else wanted):
                table.position = file.position
                rows = _rows_of_columns(record.fields) if is_columns and not record.problem else [record.fields]
                if rows is None:
                    raise file.error(record.number, "its columns differ in length. Give each a cell for every row.")
                yield from (record._replace(fields=row) for row in rows)

    return records(Scanner(file))
