"""Files that may lie on a disk or in an object store. A local one is a plain `Path`, and costs nothing extra.

A file that is not there gives `FileNotFoundError`. Any other fault of a store is retried if it may pass, and then gives
`StoreError`.
"""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

from bertforge.files.outputs import new_file
from bertforge.files.processes import process_name
from bertforge.files.remote.clients import store_of
from bertforge.files.remote.ranges import LARGEST_BLOCK, RemoteFile
from bertforge.files.remote.store import missing
from bertforge.files.remote.urls import Url as Url
from bertforge.files.remote.urls import is_url as is_url
from bertforge.files.remote.urls import parse_url

Location: TypeAlias = Path | Url

_WRITTEN_IN_MEMORY = 1 << 23  # bytes. A longer file waits for its upload in the temporary folder.


class _Unsent(tempfile.SpooledTemporaryFile):
    def close(self) -> None:
        """A wrapper that closes its sink must not discard the content."""

    def __del__(self) -> None:
        """The base class warns about a file that is open."""


def is_remote(path: Location) -> bool:
    return isinstance(path, Url)


def locate(given: str, setting: str) -> Location:
    """What the user gave for the key `setting`. It makes no connection."""
    return parse_url(given, setting) if is_url(given) else Path(given).expanduser()


def canonical(path: Location) -> Location:
    """The same for every way of naming a file, and valid on a worker that starts in another folder."""
    return path.resolve() if isinstance(path, Path) else path


def open_to_read(path: Location) -> BinaryIO:
    """Seekable. A store is read by ranges, all of one version of the object."""
    return path.open("rb") if isinstance(path, Path) else cast(BinaryIO, io.BufferedReader(RemoteFile(path), 1 << 16))


def read_range(path: Location, start: int, stop: int) -> bytes:
    if isinstance(path, Url):
        return store_of(path).read(path, start, stop) if stop > start else b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def read_bytes(path: Location) -> bytes:
    return path.read_bytes() if isinstance(path, Path) else store_of(path).read(path)


@contextmanager
def writing(path: Location) -> Iterator[BinaryIO]:
    """Others see the whole file or none of it, also if two workers write it at once."""
    if isinstance(path, Path):
        with new_file(path, process_name()) as temporary, temporary.open("wb") as file:
            yield file
    else:
        with _Unsent(_WRITTEN_IN_MEMORY) as unsent:
            yield cast(BinaryIO, unsent)
            store_of(path).put(path, cast(BinaryIO, unsent))


def write_bytes(path: Location, content: bytes | memoryview) -> None:
    if isinstance(path, Url):
        store_of(path).put(path, io.BytesIO(content))
    else:
        with writing(path) as file:
            file.write(content)


def download(remote: Location, local: Path) -> None:
    """`local` appears whole or not at all, in a folder that is made if need be."""
    make_folder(local.parent)
    with writing(local) as copy, open_to_read(remote) as file:
        shutil.copyfileobj(file, copy, LARGEST_BLOCK)


def upload(local: Path, remote: Location) -> None:
    if isinstance(remote, Path):
        download(local, remote)
    else:
        with local.open("rb") as file:
            store_of(remote).put(remote, file)


def exists(path: Location) -> bool:
    """Whether there is a file of that name."""
    return path.is_file() if isinstance(path, Path) else store_of(path).stat(path) is not None


def size_of(path: Location) -> int:
    if isinstance(path, Path):
        return path.stat().st_size
    if not (found := path if path.size is not None else store_of(path).stat(path)):
        raise missing(path)
    return found.size or 0


def make_folder(path: Location) -> None:
    """A store has no folders."""
    if isinstance(path, Path):
        path.mkdir(parents=True, exist_ok=True)


def names_in(folder: Location) -> list[str]:
    """Of its files and folders, sorted. None if it is not there."""
    if isinstance(folder, Url):
        return sorted(store_of(folder).names(folder))
    with suppress(FileNotFoundError):
        return sorted(path.name for path in folder.iterdir())
    return []


def files_under(folder: Location) -> dict[str, int]:
    """The sizes of the files at any depth, hidden ones too, by their sorted names within it. One listing of a store."""
    if isinstance(folder, Url):
        sizes = {file.path[len(folder.path) + 1 :]: file.size or 0 for file in store_of(folder).walk(folder)}
    else:
        sizes = {}
        for file in folder.rglob("*"):
            with suppress(FileNotFoundError):  # a worker may just have renamed it
                if file.is_file():
                    sizes[file.relative_to(folder).as_posix()] = file.stat().st_size
    return dict(sorted(sizes.items()))


def remove(*paths: Location) -> None:
    """Files. One that is not there is no error. A store is asked for many at a time."""
    urls: dict[str, list[Url]] = {}
    for path in paths:
        if isinstance(path, Path):
            path.unlink(missing_ok=True)
        else:
            urls.setdefault(path.scheme, []).append(path)
    for batch in urls.values():
        store_of(batch[0]).remove(batch)


def remove_tree(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        remove(*store_of(folder).walk(folder))
