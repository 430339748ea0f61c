"""What the readers of tables share: a table and its records, finding a field in one, and measuring its prose."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from bertforge.files.archives import Readable
from bertforge.files.errors import UserError
from bertforge.files.text import TextFile, has_surrogates

MISSING: Any = object()
TEXT_NAMES = ("text", "content", "contents", "body", "sentence", "article", "review", "raw_content", "tweet")
# Two words, or a run in a script that has no spaces. Ids, addresses and dates are neither.
PROSE = re.compile(r"[^\W\d]\W{0,3} \W{0,3}[^\W\d]|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{4}")
SPLIT_WORDS = {
    "train": {"train", "training"},
    "dev": {"dev", "val", "valid", "validation", "development", "testa"},
    "test": {"test", "testb"},
}
SEPARATORS = {"tab": "\t", "comma": ",", "semicolon": ";", "bar": "|", "none": "\x1f"}
_LEVELS_MEASURED = 16
_QUICKER_AS_ARRAY = 3000  # characters


@dataclass(frozen=True)
class TableOptions:
    encoding: str = "auto"
    separator: str = "auto"
    header: str = "auto"
    names: tuple[str, ...] = ()  # that the caller looks for: they help to tell a header, and a record from its wrapping
    literal_quotes: bool = False  # a TSV must show clearly that it is quoted
    part: str | None = None  # of a JSON document's lists of records, the only one to read

    def __post_init__(self) -> None:
        if self.header not in ("auto", "none") and not self.header.isdecimal():
            raise UserError(f"header={self.header} is not known. Give the header's line, such as header=1, or none.")


class Record(NamedTuple):
    number: int  # its first line, or its row in a binary file; from 1
    fields: dict[str, Any]
    problem: str | None = None  # why it could not be read, with the remedy

    def sound(self) -> "Record":
        """Itself, or a ValueError with its problem."""
        if self.problem:
            raise ValueError(self.problem)
        return self


@dataclass
class Table:
    """Its reader fills in what it finds, and counts what is no record, as `records` is gone through."""

    path: Readable | str
    format: str
    file: TextFile | None = None  # None for a binary format
    records: Iterator[Record] = field(default_factory=lambda: iter(()))
    position: int = 0  # about how far into the stored file it has come, in bytes
    rows: int = 0  # of a Parquet file; of an Arrow file, an estimate
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    unread: Counter[str] = field(default_factory=Counter)  # characters of prose outside the records, by where
    separator: str = ""
    parts: tuple[str, ...] = ()  # the names of a JSON document's lists of records
    part: str | None = None  # the only one of them that is read
    class_names: dict[str, list[str]] = field(default_factory=dict)  # by column, as `datasets` stores them

    @property
    def unit(self) -> str:
        return "row" if self.format in ("parquet", "arrow") else "line"

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"


@lru_cache(maxsize=1 << 12)
def plain_name(name: str) -> str:
    """A column's name without its letter case and word separators."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_name(names: Iterable[str], wanted: str) -> str | None:
    names = list(names)
    return wanted if wanted in names else next((name for name in names if plain_name(name) == plain_name(wanted)), None)


def split_named(name: str) -> str | None:
    """The split, train, dev or test, that a word of the name stands for."""
    words = set(re.split(r"[^a-z]+", name.lower()))
    return next((split for split, own in SPLIT_WORDS.items() if words & own), None)


def flattened(value: Any) -> list[Any]:
    values = [value]
    while any(isinstance(one, list) for one in values):
        values = [inner for one in values for inner in (one if isinstance(one, list) else [one])]
    return values


def value_of(fields: dict[str, Any], name: str) -> Any:
    """The field's value, or MISSING. `a.b` looks inside the object `a`, or inside each object of the list `a`."""
    if name in fields:
        return fields[name]
    if (found := find_name(fields, name)) is not None:
        return fields[found]
    outer, dot, inner = name.partition(".")
    nested = value_of(fields, outer) if dot else MISSING
    if not isinstance(nested, list):
        return value_of(nested, inner) if isinstance(nested, dict) else MISSING
    values = (value_of(one, inner) for one in flattened(nested) if isinstance(one, dict))
    return [value for value in values if value is not MISSING] or (MISSING if nested else [])


def listed(names: Iterable[str]) -> str:
    return ", ".join(json.dumps(name[:60], ensure_ascii=False) for name in list(names)[:12]) or "none"


def table_name(path: Readable | str, part: str | None) -> str:
    return f"{path}, list {listed([part])}" if part else str(path)


def as_text(value: Any) -> str | None:
    """A string, or a list of them as lines; None if it is neither."""
    if isinstance(value, str):
        return value
    parts = [part for part in flattened(value) if part is not None and part == part]  # NaN is not
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else None


def whole_characters(text: str) -> str:
    """Without the halves of emoji that a truncation leaves in JSON. They are no characters, and cannot be tokenized."""
    return text.encode("utf-8", "ignore").decode() if has_surrogates(text) else text


def visible_length(text: str) -> int:
    if len(text) < _QUICKER_AS_ARRAY:
        return len(text) - text.count(" ") - text.count("\n")
    codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8)
    return len(text) - int(np.count_nonzero(codes == ord(" ")) + np.count_nonzero(codes == ord("\n")))


def _add_prose(sizes: Counter[str], values: Iterable[tuple[str, Any]], outer: str, depth: int) -> None:
    for name, value in values:
        kind = type(value)
        if kind is str:
            if (" " in value or not value.isascii()) and PROSE.search(value, 0, 1000):
                sizes[outer + name] += visible_length(value)
        elif kind is dict and depth:
            _add_prose(sizes, value.items(), f"{outer}{name}." if outer or name else "", depth - 1)
        elif kind is list and depth and value and type(value[0]) not in (int, float):
            _add_prose(sizes, zip(itertools.repeat(name), value), outer, depth - 1)


def prose_sizes(values: Iterable[Any], name: str = "") -> Counter[str]:
    """The characters of running text in the records, by the names that `value_of` takes."""
    sizes: Counter[str] = Counter()
    _add_prose(sizes, zip(itertools.repeat(name), values), "", _LEVELS_MEASURED)
    return sizes
