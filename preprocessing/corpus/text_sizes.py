"""How many bytes a corpus's files unpack to, roughly. Of a store's many files, only some are opened."""

import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bertforge.files import stores
from bertforge.files.archives import Unpacked
from bertforge.files.stores import Location

_USUAL_EXPANSION, _WORTH_MEASURING = 3.5, 1 << 23  # of an archive; its bytes
_ZIP = b"PK\3\4"
_PACKED = (".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz", ".zst", ".zstd", ".zip")
# Of a store's files with one ending. A small one shows only whether it is packed, and a large one how tightly.
MOST_OPENED_SMALL, MOST_OPENED_LARGE = 8, 100
_AT_ONCE = 16


def _expansion(path: Location) -> float:
    with Unpacked(path) as unpacked:
        if not unpacked.is_compressed:
            return _USUAL_EXPANSION if unpacked.start(len(_ZIP)) == _ZIP else 1
        is_measured = stores.size_of(path) >= _WORTH_MEASURING and unpacked.start(1 << 22)
        return unpacked.size / unpacked.position if is_measured else _USUAL_EXPANSION


def _expansions_of_alike(files: list[Location], most: int) -> dict[Location, float]:
    """Those that are not opened get the median of those that are."""
    opened = files if len(files) <= most else [files[number * len(files) // most] for number in range(most)]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = dict(zip(opened, pool.map(_expansion, opened), strict=True))
    return dict.fromkeys(files, statistics.median_low(found.values())) | found


def text_sizes(paths: list[Location]) -> list[int]:
    expansions: dict[Location, float] = {}
    alike: dict[tuple[str, bool], list[Location]] = defaultdict(list)
    for path in paths:
        if isinstance(path, Path):
            expansions[path] = _expansion(path)
        elif size := stores.size_of(path):
            ending = path.suffix.lower()
            alike[ending if ending in _PACKED else "", size >= _WORTH_MEASURING].append(path)
    for (_, are_large), files in alike.items():
        expansions |= _expansions_of_alike(files, MOST_OPENED_LARGE if are_large else MOST_OPENED_SMALL)
    return [int(stores.size_of(path) * expansions.get(path, 1)) for path in paths]
