"""The files that a user means by a file, a folder or a glob. The rules are the same on a disk and in a store."""

import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.remote.globs import find_objects
from bertforge.files.stores import Location, Url

PACKED = r"(\.(gz|bz2|xz|zst))?"
NOTE = re.compile(
    r"(?i)((readme|licen[cs]e|copying|notice|citation|changelog)([._-][a-z]{2})?(\.(md|txt|rst|html|cff))?"
    rf"|sources\.md|index\.(txt|html?|json)|manifest\.json){PACKED}"
)
BOOKKEEPING = re.compile(
    rf"""(?ix)
    ( .*(md5|sha\d*|check)sums?(\.\w+)? | .*\.(md5|sha\d*|crc|sig|asc|idx|index|cdxj?|paths|torrent|lock)
    | (.*[._-])?multistream-index\d*\.txt(-p\d+p\d+)? | .*-rss\.xml
    | (dataset_infos?|dataset_dict|state|dumpstatus)\.json | _success | _(common_)?metadata | thumbs\.db | desktop\.ini
    ){PACKED}"""
)
_MOST_NOTES = 3  # with one name


def _files_under(folder: Path, own: set[Path]) -> Iterator[Path]:
    seen = set(own)
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in seen)
        yield from (Path(parent, name) for name in names if name[0] != ".")


def are_companions(notes: Sequence[str], files: int) -> list[bool]:
    """Many files called notice or index, or mostly READMEs, are the corpus itself. `files` is how many there are."""
    kinds = [re.split(r"[._-]", name.lower())[0] for name in notes]
    counts = Counter(kinds)
    most = dict.fromkeys(("readme", "license", "licence"), max(files // 2, _MOST_NOTES))  # one in each data set
    return [counts[kind] <= most.get(kind, _MOST_NOTES) for kind in kinds]


def _companions(files: list[Location]) -> list[Location]:
    """The files that describe a corpus."""
    notes = list({file: None for file in files if NOTE.fullmatch(file.name)})
    few = itertools.compress(notes, are_companions([file.name for file in notes], len(files)))
    return [*few, *(file for file in files if BOOKKEEPING.fullmatch(file.name))]


def _named_by(path: Location, own: Collection[Location]) -> list[Location] | None:
    """None if nothing has that name. A folder on a disk may be there, and empty."""
    if isinstance(path, Url):
        return [*find_objects(path, [folder for folder in own if isinstance(folder, Url)])] or None
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    local = {folder.resolve() for folder in own if isinstance(folder, Path)}
    found = [file for match in matches for file in (_files_under(match, local) if match.is_dir() else [match])]
    return [*found] if matches else None


def _full_name(file: Location) -> str:
    return os.path.abspath(file) if isinstance(file, Path) else str(file)


def find_files(
    setting: str, inputs: list[str], own: Collection[Location] = ()
) -> tuple[list[Location], list[Location]]:
    """(files in sorted order, each once; their companions). Hidden files and the job's `own` are not part of a folder.

    A store's files come with their sizes and versions, from a listing.
    """
    files: set[Location] = set()
    companions: set[Location] = set()
    for given in inputs:
        path = stores.locate(given, setting)
        if (found := _named_by(path, own)) is None:
            raise UserError(f"{setting}={given}: no such file or folder. Name the corpus's file, folder or glob.")
        companions.update(file for file in _companions(found) if file != path)
        found = [file for file in found if file == path or file not in companions]
        if odd := next((file for file in found if isinstance(file, Path) and not file.is_file()), None):
            raise UserError(f"{odd}: not a regular file (a pipe or a broken link?). Save the text to a file first.")
        if not any(map(stores.size_of, found)):
            raise UserError(f"{setting}={given} is empty. Name a corpus that holds text.")
        files.update(found)
    unique = {stores.canonical(file): file for file in sorted(files, key=_full_name)}
    # The companions are in the order of `Path`, which compares folder by folder.
    return list(unique.values()), sorted(companions - files, key=lambda file: str(file).split("/"))
