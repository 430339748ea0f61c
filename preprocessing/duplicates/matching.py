"""The second stage of `dedup=near`: comparing the documents that agree in a band, one bucket of keys at a time.

Under each key a document is compared with a few earlier ones that are unlike each other, the leaders. So a million
copies take a million comparisons, and a bucket that they swell is read in parts, of which only the leaders are held.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from bertforge.files import stores
from bertforge.files.stores import Location
from bertforge.preprocessing.duplicates import minhash
from bertforge.preprocessing.duplicates.sketching import BAND, Sketched, bands_path

LINK = np.dtype([("document", np.uint32), ("earlier", np.uint32)])
_MOST_LEADERS = 8
_BANDS_AT_ONCE = 1 << 20
_REQUESTS_AT_ONCE = 8  # a large corpus's bucket is thousands of short ranges


@dataclass(frozen=True)
class Bucket:
    number: int
    extents: np.ndarray  # [files, 3]: the file's first document, and the bucket's first band and end in it


def links_path(folder: Location, bucket: int) -> Location:
    return folder / f"links-{bucket}"


def plan_matches(parts: list[Sketched]) -> list[tuple[int, Bucket]]:
    """(bytes, bucket)"""
    starts = np.array([part.start for part in parts], np.uint32)
    bounds = np.pad(np.stack([part.bucket_ends for part in parts]), [(0, 0), (1, 0)])
    buckets = [Bucket(at, np.column_stack([starts, bounds[:, at : at + 2]])) for at in range(bounds.shape[1] - 1)]
    return [(int(np.diff(bucket.extents[:, 1:]).sum()) * BAND.itemsize, bucket) for bucket in buckets]


def find_leaders(
    groups: np.ndarray, members: np.ndarray, digests: np.ndarray, threshold: float, most: int
) -> np.ndarray:
    """For each member, the first leader of its group that it is like, or itself if it is a leader, or else -1.

    `members` are indexes into `digests`, sorted by `groups` and then by document. A leader is like no earlier leader,
    and a group has at most `most`.
    """
    leaders, waiting = np.full(len(members), -1), np.arange(len(members))
    for _ in range(most):
        if not len(waiting):
            break
        own_groups = groups[waiting]
        firsts = np.flatnonzero(np.append(True, own_groups[1:] != own_groups[:-1]))
        offered = np.repeat(members[waiting[firsts]], np.diff(firsts, append=len(waiting)))
        similar = minhash.are_similar(digests, members[waiting], offered, threshold)
        leaders[waiting[similar]] = offered[similar]
        waiting = waiting[~similar]
    return leaders


def _parts(bucket: Bucket) -> Iterator[list[tuple[int, int, int]]]:
    """Its extents in the order of their documents, in lists of a size that a worker can hold."""
    part: list[tuple[int, int, int]] = []
    size = 0
    for document, first, end in bucket.extents.tolist():
        for start in range(first, end, _BANDS_AT_ONCE):
            part.append((document, start, stop := min(start + _BANDS_AT_ONCE, end)))
            if (size := size + stop - start) >= _BANDS_AT_ONCE:
                yield part
                part, size = [], 0
    if part:
        yield part


def _read_bands(extent: tuple[int, int, int], folder: Location) -> np.ndarray:
    document, start, stop = extent
    content = stores.read_range(bands_path(folder, document), start * BAND.itemsize, stop * BAND.itemsize)
    return np.frombuffer(content, BAND)


def _link(bands: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The links from documents to their leaders, and by band whether it leads."""
    members = np.argsort(bands["key"], kind="stable")
    keys = bands["key"][members]
    is_repeat = keys[1:] == keys[:-1]
    is_shared = np.append(is_repeat, False) | np.append(False, is_repeat)
    members, keys = members[is_shared], keys[is_shared]
    leaders = find_leaders(keys, members, bands["digest"], threshold, _MOST_LEADERS)

    leads = np.ones(len(bands), bool)
    leads[members] = leaders == members
    follows = (leaders != members) & (leaders >= 0)
    links = np.empty(np.count_nonzero(follows), LINK)
    links["document"], links["earlier"] = bands["document"][members[follows]], bands["document"][leaders[follows]]
    return links, leads


def match(bucket: Bucket, threshold: float, folder: Location) -> int:
    """Writes a link from each document to an earlier one that it is like. Returns how many there are."""
    bands, count = np.zeros(0, BAND), 0
    with stores.writing(links_path(folder, bucket.number)) as file, ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        each = pool.map if stores.is_remote(folder) else map
        for part in _parts(bucket):
            bands = np.concatenate([bands, *each(partial(_read_bands, folder=folder), part)])
            links, leads = _link(bands, threshold)
            file.write(links.tobytes())
            bands, count = bands[leads], count + len(links)
    return count
