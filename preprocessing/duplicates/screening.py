"""The third stage of `dedup=near`: a stricter look at the few documents that may be held out for validation.

The bands miss some pairs, and others lie just under the threshold. Both documents of such a pair stay in training.
They are found through narrower bands: 32 of 4 hashes, cut from the sketches.
"""

import math
from dataclasses import dataclass

import numpy as np

from bertforge.files import stores
from bertforge.files.stores import Location
from bertforge.preprocessing.duplicates import minhash
from bertforge.preprocessing.duplicates.sketching import Sketched, gather_sketches, read_sketches

_CANDIDATE = np.dtype([("document", np.uint32), ("sketch", np.uint8, minhash.SKETCH_BINS)])
_CANDIDATES, _KEPT = "candidates", "kept"
_MOST_ITEM_CANDIDATES = 1 << 18
_MOST_ITEM_PARTS = 16
_MOST_COMPARED = 8  # of the candidates that share a key, as the pages of one template do
_FILTER_BITS = 22


@dataclass(frozen=True)
class ScreenItem:
    parts: list[Sketched]
    candidates: tuple[int, int]  # the first and the end


def plan_screening(
    parts: list[Sketched], candidates: np.ndarray, is_kept: np.ndarray, workers: int, folder: Location
) -> list[tuple[int, ScreenItem]]:
    """(bytes, item). `candidates` are documents, in order."""
    if not len(candidates):
        return []
    entries = np.empty(len(candidates), _CANDIDATE)
    entries["document"], entries["sketch"] = candidates, np.concatenate([*gather_sketches(folder, parts, candidates)])
    entries = entries[entries["sketch"].any(axis=1)]
    stores.write_bytes(folder / _CANDIDATES, entries.tobytes())
    stores.write_bytes(folder / _KEPT, is_kept.data)

    bare = [part._replace(bucket_ends=part.bucket_ends[:0]) for part in parts]
    step, items = min(math.ceil(len(parts) / workers), _MOST_ITEM_PARTS), []
    for first in range(0, len(entries), _MOST_ITEM_CANDIDATES):
        for start in range(0, len(parts), step):
            item = ScreenItem(bare[start : start + step], (first, min(first + _MOST_ITEM_CANDIDATES, len(entries))))
            items.append(((item.parts[-1].stop - item.parts[0].start) * minhash.SKETCH_BINS, item))
    return items


def _equal_keys(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(the order of `wanted`, the indexes of the keys that may be in it, and their first places in that order)"""
    order, mask = np.argsort(wanted, kind="stable"), (1 << _FILTER_BITS) - 1
    is_wanted = np.zeros(1 << _FILTER_BITS, bool)  # spares most keys the search
    is_wanted[wanted & mask] = True
    found = np.flatnonzero(is_wanted[keys & mask])
    return order, found, np.searchsorted(wanted[order], keys[found])


def screen(item: ScreenItem, least_similarity: float, folder: Location) -> np.ndarray:
    """The candidates that resemble another kept document."""
    content = stores.read_range(folder / _CANDIDATES, *(at * _CANDIDATE.itemsize for at in item.candidates))
    entries = np.frombuffer(content, _CANDIDATE)
    candidates, wanted = entries["document"], np.ascontiguousarray(entries["sketch"])
    has_neighbour = np.zeros(len(candidates), bool)
    for part in item.parts:
        kept = np.flatnonzero(np.frombuffer(stores.read_range(folder / _KEPT, part.start, part.stop), bool))
        documents, sketches = part.start + kept, read_sketches(folder, part, part.start, part.stop)[kept]
        resembles = np.zeros(len(documents), bool)
        for keys, wanted_keys in zip(sketches.view(np.uint32).T, wanted.view(np.uint32).T, strict=True):
            order, rows, places = _equal_keys(keys, wanted_keys)
            for _ in range(_MOST_COMPARED):
                offered = order[np.minimum(places, len(order) - 1)]
                agree = (places < len(order)) & (wanted_keys[offered] == keys[rows])
                rows, places, offered = rows[agree], places[agree] + 1, offered[agree]
                similar = minhash.sketch_similarity(sketches[rows], wanted[offered]) >= least_similarity
                similar &= documents[rows] != candidates[offered]
                has_neighbour[offered[similar]] = resembles[rows[similar]] = True
        has_neighbour |= np.isin(candidates, documents[resembles])
    return candidates[has_neighbour]
