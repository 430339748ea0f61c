"""Joining the links between similar documents into clusters, in the job's own process.

Links make chains, and the end of a long one may have nothing in common with its start. So a document is dropped only
if it also resembles a document that is kept.
"""

import numpy as np

from bertforge.files import stores
from bertforge.files.stores import Location
from bertforge.preprocessing.duplicates import minhash
from bertforge.preprocessing.duplicates.matching import LINK, find_leaders, links_path
from bertforge.preprocessing.duplicates.sketching import Sketched, gather_sketches

_LINKS_AT_ONCE = 1 << 23
_MOST_KEPT_OF_A_TREE = 256  # that others are compared with. What resembles none of them is kept too.


def resemblance(threshold: float) -> float:
    """About the similarity of two near-copies of one document."""
    return threshold**2


def _parents(documents: int, link_counts: list[int], folder: Location) -> np.ndarray:
    """The first document that each is linked to, or itself."""
    parents = np.arange(documents, dtype=np.uint32)
    for bucket, count in enumerate(link_counts):
        for start in range(0, count, _LINKS_AT_ONCE):
            extent = start * LINK.itemsize, min(start + _LINKS_AT_ONCE, count) * LINK.itemsize
            links = np.frombuffer(stores.read_range(links_path(folder, bucket), *extent), LINK)
            np.minimum.at(parents, links["document"], links["earlier"])
    return parents


def first_documents(parts: list[Sketched], link_counts: list[int], threshold: float, folder: Location) -> np.ndarray:
    """By document, the first of its cluster."""
    firsts = parents = _parents(parts[-1].stop, link_counts, folder)
    while not np.array_equal(above := firsts[firsts], firsts):
        firsts = above
    is_chained = firsts != parents  # not compared with its tree's root yet
    is_chained[firsts[is_chained]] = True
    chained = np.flatnonzero(is_chained)
    del parents, above, is_chained

    digests, done = np.empty((len(chained), minhash.DIGEST_WORDS), np.uint64), 0
    for sketches in gather_sketches(folder, parts, chained):
        digests[done : done + len(sketches)] = minhash.digests_of(sketches)
        done += len(sketches)
    members = np.argsort(firsts[chained], kind="stable")
    trees = firsts[chained[members]]
    leaders = find_leaders(trees, members, digests, resemblance(threshold), _MOST_KEPT_OF_A_TREE)
    firsts[chained[members]] = chained[np.where(leaders < 0, members, leaders)]
    return firsts
