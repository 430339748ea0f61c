"""Naming files without saying where they lie."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from bertforge.files.stores import Location


def _from_root(path: Location) -> str:
    if isinstance(path, Path):
        return os.path.abspath(path)
    # A web address may have a password before its path and a signature after it.
    inner = urlsplit(str(path)).path if path.protocol in ("http", "https") else path.path
    return posixpath.normpath(f"/{inner.lstrip('/')}")


def names_within(paths: Sequence[Location]) -> list[str]:
    """Each file's name from the innermost folder that has them all."""
    full = [_from_root(path) for path in paths]
    folder = posixpath.commonpath([posixpath.dirname(name) for name in full])
    return [name[len(folder) :].lstrip("/") for name in full]
