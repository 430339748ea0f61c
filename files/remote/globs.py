"""The objects that a URL names, by the rules of `glob` and `os.walk`, from one listing."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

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


def _sifted(files: Iterable[Url], folder: Url, pattern: Sequence[str], own: Collection[Url]) -> Iterator[Url]:
    """As on a disk, a file comes once for each match that holds it."""
    inner = [one for one in own if one.is_relative_to(folder) and one != folder]
    for file in files:
        if not any(map(file.is_relative_to, inner)):
            names = file.path[len(folder.path) + 1 :].split("/")
            yield from (file for depth in _matched_depths(pattern, names) if not any(map(_is_hidden, names[depth:])))


def find_objects(url: Url, own: Collection[Url] = ()) -> list[Url]:
    """A name with wildcards is first tried as it stands. Files in the folders `own` are left out of other folders."""
    store = store_of(url)
    inside: Iterable[Url]
    if wildcard := _WILDCARD.search(url.path):
        folder, _, start = url.path[: wildcard.start()].rpartition("/")
        listed = list(store.walk(Url(url.scheme, folder), start))
        if not (named := [file for file in listed if file.is_relative_to(url)]):
            return list(_sifted(listed, Url(url.scheme, folder), url.path[len(folder) + 1 :].split("/"), own))
        file, inside = next((one for one in named if one == url), None), (one for one in named if one != url)
    else:
        file, inside = store.stat(url), store.walk(url)
    if file and file.size:  # some programs mark a folder with an empty object
        return [file]
    return list(_sifted(inside, url, [], own)) or ([file] if file else [])
