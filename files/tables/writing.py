"""Writing a table in the format that its name asks for, as its rows come."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bertforge.files import outputs

WRITTEN_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_CELLS_AT_A_TIME = 1 << 20
Row = dict[str, Any]


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula, and an apostrophe is its mark for plain text."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"[+-]\d*\.?\d*", value) else value


def _write_parquet(path: Path, names: list[str], rows: Iterator[Row]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    parts = []
    while part := list(itertools.islice(rows, max(_CELLS_AT_A_TIME // len(names), 1))):
        parts.append(pa.table({name: [row.get(name) for row in part] for name in names}))
    pq.write_table(pa.concat_tables(parts, promote_options="permissive"), path)  # a part may be all nulls


def write_table(path: Path, names: list[str], rows: Iterable[Row]) -> None:
    suffix = path.suffix.lower()
    with outputs.new_file(path) as temporary:
        if suffix == ".parquet":
            _write_parquet(temporary, names, iter(rows))
            return
        with temporary.open("w", encoding="utf-8", newline="") as file:
            if suffix == ".jsonl":
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            else:
                writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
                writer.writerow(map(_cell, names))
                writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
