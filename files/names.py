"""Naming files without saying where they lie."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from bertforge.files.stores import Location


def _from_root(path: Location) -> str:
    return os.path.abspath(path) if isinstance(path, Path) else posixpath.normpath(f"/{path.path}")


def names_within(paths: Sequence[Location]) -> list[str]:
    """Each file's name from the innermost folder that has them all."""
    full = [_from_root(path) for path in paths]
    folder = posixpath.commonpath([posixpath.dirname(name) for name in full])
    return [name[len(folder) :].lstrip("/") for name in full]


def short_names(paths: Sequence[Location]) -> list[str]:
    """Each file's name with as few of its folders as tell it from the others: RTE/dev.tsv and SST-2/dev.tsv."""
    parts = [_from_root(path).lstrip("/").split("/") for path in paths]
    for kept in range(1, max(map(len, parts)) + 1):
        names = ["/".join(own[-kept:]) for own in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]  # the same path in two stores
