"""Opening a table in whichever format it has, and writing one in the format that its name asks for."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bertforge.files import outputs
from bertforge.files.tables import delimited
from bertforge.files.tables.columnar import detect_columnar, read_columnar
from bertforge.files.tables.json_records import detect_json, read_json_document, read_json_lines
from bertforge.files.tables.records import Table
from bertforge.files.text import TextFile

WRITTEN_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_SAMPLE_CHARACTERS = 1 << 17


def _json_format(file: TextFile) -> str | None:
    sample = file.head(_SAMPLE_CHARACTERS)
    by_name = "json" if sample.lstrip().startswith("[") else "jsonl"
    return detect_json(sample) or (by_name if _JSON_SUFFIXES & {one.lower() for one in file.path.suffixes} else None)


def is_table(path: Path, encoding: str = "auto") -> bool:
    """As opposed to plain text, which a CSV file can be told from only by its name."""
    named = {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}
    return bool(named or detect_columnar(path) or _json_format(TextFile.open(path, encoding)))


def open_table(path: Path, encoding: str = "auto", names: Iterable[str] = (), literal_quotes: bool = False) -> Table:
    """`names` and `literal_quotes` are hints for `delimited.sniff`."""
    if name := detect_columnar(path):
        return Table(path, name, None, read_columnar(path))
    file = TextFile.open(path, encoding)
    if name := _json_format(file):
        return Table(path, name, file.encoding, (read_json_lines if name == "jsonl" else read_json_document)(file))
    dialect = delimited.sniff(file, names, literal_quotes)
    return Table(path, dialect.format, file.encoding, delimited.read_delimited(file, dialect))


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula, and an apostrophe is its mark for plain text."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"[+-]\d*\.?\d*", value) else value


def write_table(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    names, suffix = list(dict.fromkeys(name for row in rows for name in row)), path.suffix.lower()
    with outputs.new_file(path) as temporary:
        if suffix == ".parquet":
            import pyarrow as pa
            import pyarrow.parquet as pq

            pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), temporary)
            return
        with temporary.open("w", encoding="utf-8", newline="") as file:
            if suffix == ".jsonl":
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            else:
                writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
                writer.writerow(map(_cell, names))
                writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
