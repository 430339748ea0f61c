"""Files that may lie on a disk or in an object store. A local one is a plain `Path`, and costs nothing extra."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

from upath import UPath

from bertforge.files.outputs import new_file
from bertforge.files.processes import process_name

Location: TypeAlias = Path | UPath


def is_url(given: str) -> bool:
    return "://" in given


def is_remote(path: Location) -> bool:
    return not isinstance(path, Path)


def locate(given: str, setting: str) -> Location:
    """What the user gave for the key `setting`."""
    return UPath(given, use_listings_cache=False) if is_url(given) else Path(given).expanduser()


def canonical(path: Location) -> Location:
    """The same for every way of naming a file, and valid on a worker that starts in another folder."""
    return path.resolve() if isinstance(path, Path) else path


def open_to_read(path: Location) -> BinaryIO:
    """Seekable. A store is read by ranges."""
    return cast(BinaryIO, path.open("rb"))


def read_range(path: Location, start: int, stop: int) -> bytes:
    if isinstance(path, UPath):
        return path.fs.cat_file(path.path, start, stop) if stop > start else b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def read_bytes(path: Location) -> bytes:
    return path.read_bytes()


@contextmanager
def writing(path: Location) -> Iterator[BinaryIO]:
    """Others see the whole file or none of it, also if two workers write it at once."""
    if isinstance(path, Path):
        with new_file(path, process_name()) as temporary, temporary.open("wb") as file:
            yield file
    else:
        with path.open("wb") as file:
            yield cast(BinaryIO, file)


def write_bytes(path: Location, content: bytes | memoryview) -> None:
    with writing(path) as file:
        file.write(content)


def exists(path: Location) -> bool:
    """Whether there is a file of that name."""
    return path.is_file()


def make_folder(path: Location) -> None:
    """A store has no folders."""
    if isinstance(path, Path):
        path.mkdir(parents=True, exist_ok=True)


def names_in(folder: Location) -> list[str]:
    """Of its files and folders, sorted. None if it is not there."""
    with suppress(FileNotFoundError):
        return sorted(path.name for path in folder.iterdir())
    return []


def remove(*paths: Location) -> None:
    """Files. One that is not there is no error."""
    for path in paths:
        path.unlink(missing_ok=True)


def remove_tree(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        with suppress(FileNotFoundError):
            folder.fs.rm(folder.path, recursive=True)
