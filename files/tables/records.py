"""What the readers of tables share: the record type, and finding a field in one."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

MISSING: Any = object()
TEXT_NAMES = ("text", "content", "contents", "body", "sentence", "article", "review", "raw_content", "tweet")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    number: int  # its first line, or its row in a binary file; from 1
    fields: dict[str, Any]
    problem: str | None = None  # why it could not be read, with the remedy
    position: int = 0  # about how far into the stored file it lies, in bytes

    def sound(self) -> "Record":
        """Itself, or a ValueError with its problem."""
        if self.problem:
            raise ValueError(self.problem)
        return self


@dataclass(frozen=True)
class Table:
    path: Path
    format: str
    encoding: str | None  # None for a binary format
    records: Iterator[Record]

    def place(self, number: int) -> str:
        return f"{self.path}, {'line' if self.encoding else 'row'} {number}"


def plain_name(name: str) -> str:
    """A column's name without its letter case and word separators."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_name(names: Iterable[str], wanted: str) -> str | None:
    names = list(names)
    return wanted if wanted in names else next((name for name in names if plain_name(name) == plain_name(wanted)), None)


def value_of(fields: dict[str, Any], name: str) -> Any:
    """The field's value, or MISSING. `a.b` looks inside the object `a`."""
    if name in fields:
        return fields[name]
    if (found := find_name(fields, name)) is not None:
        return fields[found]
    outer, dot, inner = name.partition(".")
    return value_of(nested, inner) if dot and isinstance(nested := value_of(fields, outer), dict) else MISSING


def listed(names: Iterable[str]) -> str:
    return ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in list(names)[:12]) or "none"


def as_text(value: Any) -> str | None:
    """A string, or a list of them as lines; None if it is neither."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "\n".join(value)
    if not isinstance(value, str):
        return None
    return value if value.isascii() else _LONE_SURROGATE.sub("", value)  # half an emoji, left by a truncation


def prose_sizes(sample: Sequence[dict[str, Any]]) -> dict[str, int]:
    """By field, largest first: the characters in values that are running text, unlike ids, addresses and dates."""
    sizes: dict[str, int] = {}
    for fields in sample:
        for name, value in fields.items():
            text = as_text(value) or ""
            if re.search(r"[^\W\d]\W* +\W*[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{4}", text[:1000]):
                sizes[name] = sizes.get(name, 0) + len(text)
    return dict(sorted(sizes.items(), key=lambda entry: -entry[1]))
