"""Checking the settings in a model's JSON files. One that is not known might change the results, so it is refused."""

import json
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError

_LONGEST_SHOWN = 80


def spelt(name: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"{name}={text[:_LONGEST_SHOWN]}{'...' if len(text) > _LONGEST_SHOWN else ''}"


def not_implemented(path: Path, name: str, value: Any, remedy: str = "Use another model") -> UserError:
    return UserError(f"{path}: {spelt(name, value)} is not implemented here, and may change the results. {remedy}.")


def wrong_value(path: Path, name: str, value: Any, wanted: str) -> UserError:
    shown = spelt(name, f'"{value}"' if isinstance(value, str) else value)
    return UserError(f"{path}: {shown} is not {wanted}. Mend it, or restore the file from its source.")


def check_known(path: Path, stored: Mapping[str, Any], free: Container[str], fixed: Mapping[str, Any]) -> None:
    """The settings in `free` may have any value, and those in `fixed` only the one given. The rest must be empty."""
    for name, value in stored.items():
        is_private = name.startswith("_")  # the writer's notes, such as where it had the model from
        if is_private or name in free or value in (None, [], {}) or value == fixed.get(name):
            continue
        remedy = "Use another model, or remove the setting from a copy of the folder if the model does not need it"
        raise not_implemented(path, name, value, remedy)
