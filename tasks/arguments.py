"""Checking what callers of the Python interface pass, so that bad input raises `UserError` and nothing else."""

import numbers
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from bertforge.files.errors import UserError


def wrong(name: str, value: Any, wanted: str) -> UserError:
    return UserError(f"{name} is {reprlib.repr(value)} ({type(value).__name__}). Give {wanted}.")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong(name, value, "a str")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        cause = f"is not valid Unicode: character {error.start} is the lone surrogate {value[error.start]!a}"
        raise UserError(f"{name} {cause}. Decode the text with its right encoding.") from None
    return str(value)  # not NumPy's kind


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or (least is not None and value < least):
        raise wrong(name, value, "a whole number" if least is None else f"a whole number of {least} or more")
    return int(value)


def path(name: str, value: Any) -> str:
    given = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(given, str) and "\0" not in given:
        with suppress(RuntimeError):  # ~name, of no user
            Path(given).expanduser()
            return given
    raise wrong(name, value, "a folder's path, or a name on the Hugging Face Hub")


def listed(name: str, values: Any, count: int | None = None) -> list[Any]:
    """Of a list, tuple, array, column or generator, with `count` entries if that is given. A str is one entry."""
    if isinstance(values, str):
        values = [values]
    elif isinstance(values, pa.Array | pa.ChunkedArray):
        values = values.to_pylist()
    # Going through a dict or a data frame would give its keys.
    is_table = isinstance(values, Mapping) or hasattr(values, "columns")
    if is_table or isinstance(values, bytes) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise wrong(name, values, "a list, or one column of a table")
    entries = list(values)
    if not entries or count not in (None, len(entries)):
        wanted = "at least one" if count is None else f"{count}, one for each text"
        raise UserError(f"{name} has {len(entries)} entries. Give {wanted}.")
    return entries


def texts(name: str, values: Any, count: int | None = None) -> list[str]:
    return [text(f"{name}[{at}]", one) for at, one in enumerate(listed(name, values, count))]


@contextmanager
def reading_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise UserError(f"{place}{error.strerror or error}. Check the model's path and its permissions.") from error
