"""The commands' keys as keyword arguments."""

import dataclasses
import os
import typing
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from bertforge.files import keys
from bertforge.files.errors import UserError

Settings = TypeVar("Settings")
RUNNER_KEYS = ("runner", "runner_options", "dask")  # a pipeline has options of its own


def _converted(name: str, kind: Any, value: Any) -> Any:
    origin, kinds = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return _built(kind, value, f"{name}.")
    if origin is dict and isinstance(value, Mapping):
        return {key: _converted(f"{name}.{key}", kinds[1], entry) for key, entry in value.items()}
    if origin is list:
        return [_converted(name, kinds[0], one) for one in (value if isinstance(value, list | tuple) else [value])]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    allowed = (kind,) if origin is None else (dict,) if origin is dict else kinds
    if type(value) is int and float in allowed:
        return float(value)
    if type(value) not in allowed:
        names = " or ".join("dict" if dataclasses.is_dataclass(one) else one.__name__ for one in allowed)
        raise UserError(f"{name} is of type {type(value).__name__}. Give a {names}.")
    return value


def _built(kind: type[Settings], given: Mapping[str, Any], prefix: str = "", refused: Collection[str] = ()) -> Settings:
    kinds = {name: one for name, one in typing.get_type_hints(kind).items() if name not in refused}
    if unknown := [name for name in given if name not in kinds]:
        raise UserError(f"{prefix}{unknown[0]} is not a key here. Choose from {', '.join(sorted(kinds))}.")
    return kind(**{name: _converted(prefix + name, kinds[name], value) for name, value in given.items()})


def settings_from(
    kind: type[Settings], given: Mapping[str, Any], refused: Collection[str] = (), **own: Any
) -> Settings:
    """Nested keys are dicts, and one value stands for a list of one. The user may not give those in `own` either."""
    settings = _built(kind, given, refused=[*refused, *own])
    for name, value in own.items():
        setattr(settings, name, value)
    keys.check(settings)
    return settings
