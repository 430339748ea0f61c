"""Reading a row's cells. Each function raises a ValueError that says what is wrong with the row."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bertforge.files.tables.records import MISSING, as_text, listed, value_of, whole_characters

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY_ITEM = re.compile(rf"({_QUOTED}|[\d.]+)(\s+(?=['\"\d-]))?|array\(|,\s*dtype=[^)]*\)|\)")


def cell(fields: dict[str, Any], name: str) -> Any:
    if (value := value_of(fields, name)) is MISSING:
        raise ValueError(f'no "{name}" field (found {listed(fields)}). Mend the row.')
    return value


def plain_text(value: Any) -> str:
    """Empty for a missing value, and for one that is neither text nor a number."""
    return whole_characters(as_text(str(value) if type(value) in (int, float) and value == value else value) or "")


def text_cell(fields: dict[str, Any], name: str) -> str:
    if "+" in name and value_of(fields, name) is MISSING:
        return " ".join(filter(None, (text_cell(fields, part) for part in name.split("+"))))
    value = cell(fields, name)
    if type(value) not in (str, int, float) and as_text(value) is None:
        raise ValueError(f'"{name}" is not text. Mend the row, or set text_column.')
    return plain_text(value)


def plain_label(value: Any) -> str:
    """The same for 1, "1", " 1" and 1.0, as which a label comes back from a spreadsheet or a data frame."""
    if value is None or value is MISSING:
        return ""
    label = whole_characters(unicodedata.normalize("NFKC", str(value)).strip().replace("−", "-"))
    return re.sub(r"^\+?(-?\d+)[.,]0{1,2}$", r"\1", label)


def label_cell(fields: dict[str, Any], name: str) -> str:
    """Empty if the row has none."""
    if isinstance(value := value_of(fields, name), list | dict):
        raise ValueError(f'"{name}" holds several values, and an example has one label here. Use task=multilabel.')
    return plain_label(value)


def named_label(label: str, names: Sequence[str]) -> str:
    """The name that a numbered label stands for."""
    if label.isdecimal() and int(label) < len(names):
        return names[int(label)]
    if label not in names:
        raise ValueError(f'the label "{label[:40]}" is not known ({listed(names)}). Mend it, or label_names.')
    return label


def unpacked(value: Any) -> Any:
    """A list or an object that was saved in a CSV cell, as JSON, Python or NumPy prints it; else the value itself."""
    if not (isinstance(value, str) and re.fullmatch(r"(?s)\s*[\[{].*[\]}]\s*", value)):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    # NumPy prints no commas, and Python would then join neighbouring strings into one.
    source = _NUMPY_ITEM.sub(lambda item: (item[1] or "") + "," * bool(item[2]), value.strip())
    with (
        suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        found = ast.literal_eval(source)
        return sorted(found) if isinstance(found, set) else found
    return value
