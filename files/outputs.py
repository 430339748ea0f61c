"""Writing results so that a crash leaves either the whole result or none of it."""

import json
import os
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError
from bertforge.files.remote.clients import store_of
from bertforge.files.remote.urls import Url

PARTIAL = ".partial"
_FILE_SUFFIXES = (".txt", ".json", ".csv", ".tsv", ".jsonl", ".xlsx", ".npz", ".pt")  # an out like this is no folder


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_file(path: Path, writer: str = "") -> Iterator[Path]:
    """Yields a name to write to, which becomes `path` if the block succeeds. `writer` keeps rivals apart."""
    temporary = path.with_name(f".{path.name}{writer}{PARTIAL}")
    try:
        yield temporary
        _flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with new_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `path` if the block succeeds. `path` must be absent or empty."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name}{PARTIAL}")
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for file in temporary.rglob("*"):
            if file.is_file():
                _flush_to_disk(file)
        temporary.rename(path)
        with suppress(OSError):  # not every file system can, and older results are deleted only after this
            _flush_to_disk(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def visible_entries(out: Path | Url) -> list[str]:
    if isinstance(out, Url):
        if out.scheme == "hf":
            raise UserError(f"out={out}: the Hub is only read. Name a folder, or one in s3:// or gs://.")
        names = store_of(out).names(out)
        if not names and store_of(out).stat(out):
            raise UserError(f"out={out} is a file. Name a folder.")
        return sorted(name for name in names if name[0] != ".")
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file. Name a folder.")
    return sorted(entry.name for entry in out.glob("[!.]*"))


def _occupied(out: Path | Url, entry: str) -> UserError:
    return UserError(f"out={out} already holds other files, such as {entry}. Choose a new or empty folder.")


def require_empty(out: Path | Url) -> None:
    if entries := visible_entries(out):
        raise _occupied(out, entries[0])


def require_only(out: Path, own: Container[str] = ()) -> None:
    """Nothing but the names in `own`, and a batch job's log, which may be in the folder before the job is."""
    for entry in visible_entries(out):
        if entry not in own and not entry.endswith((".out", ".err", ".log")):
            raise _occupied(out, entry)


def unused_file(out: str, usual_name: str, suffixes: tuple[str, ...] = (".json",)) -> Path:
    """The file that `out` names, or `usual_name` in it if it has none of the suffixes and so is a folder."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in suffixes:
        if path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir():
            raise UserError(f"out={out}: that format is not written here. Use {', '.join(suffixes)} or a folder.")
        visible_entries(path)
        path /= usual_name
    if path.exists():
        raise UserError(f"{path} already exists, and is not overwritten. Choose another out, or delete it.")
    return path
