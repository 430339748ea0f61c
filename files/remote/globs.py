"""The objects that a URL names, by the rules of `glob` and `os.walk`, from one listing."""

import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence

from bertforge.files.remote.clients import store_of
from bertforge.files.remote.urls import Url

_WILDCARD = re.compile(r"[*?\[]")


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _matched_depths(pattern: Sequence[str], names: Sequence[str]) -> set[int]:
    """Each count of leading `names` that the pattern's parts match. Short of all, they name a folder."""
    depths = {0}
    for part in pattern:
        if part == "**":
            depths.discard(len(names))  # it follows only a folder
            for depth, name in enumerate(names):
                if depth in depths and not _is_hidden(name):
                    depths.add(depth + 1)
        else:
            visible = (depth for depth in depths - {len(names)} if _is_hidden(part) or not _is_hidden(names[depth]))
            depths = {depth + 1 for depth in visible if fnmatch.fnmatchcase(names[depth], part)}
    return depths


def _matching(folder: Url, pattern: Sequence[str], own: Collection[Url]) -> Iterator[Url]:
    """As on a disk, a file comes once for each match that holds it."""
    inner = [one for one in own if one.is_relative_to(folder) and one != folder]
    for file in store_of(folder).walk(folder, _WILDCARD.split(pattern[0])[0] if pattern else ""):
        if not any(map(file.is_relative_to, inner)):
            names = file.path[len(folder.path) + 1 :].split("/")
            yield from (file for depth in _matched_depths(pattern, names) if not any(map(_is_hidden, names[depth:])))


def find_objects(url: Url, own: Collection[Url] = ()) -> list[Url]:
    """A name with wildcards is first tried as it stands. Files in the folders `own` are left out of other folders."""
    file = store_of(url).stat(url)
    if file and file.size:  # some programs mark a folder with an empty object
        return [file]
    if found := list(_matching(url, [], own)) or ([file] if file else []):
        return found
    if not (wildcard := _WILDCARD.search(url.path)):
        return []
    folder = url.path[: wildcard.start()].rpartition("/")[0]
    return list(_matching(Url(url.scheme, folder), url.path[len(folder) + 1 :].split("/"), own))
