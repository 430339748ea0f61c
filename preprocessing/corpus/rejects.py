"""A sample of the documents that the readers and filters drop: for each reason, those with the lowest hashes.

A work item leaves its sample in scratch and returns only the hashes. The job then fetches the few that it needs.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertforge.files import stores
from bertforge.files.stores import Location
from bertforge.preprocessing.filters.applying import FilterCounts, Rejected
from bertforge.preprocessing.readers.documents import id_of, text_of, url_of

DOCUMENTS_SHOWN, CHARACTERS_SHOWN = 20, 2000  # for each reason; of each text
READING = "reading"  # the step before the filters
READING_THREADS = 8
Rule = tuple[str, str]  # (step, reason)


class Example(NamedTuple):
    file: int  # its index in the corpus
    id: str
    url: str
    reason: str
    detail: str
    text: str
    is_cut: bool


@dataclass
class StoredRejects:
    path: Location  # an example a line, in the corpus's order
    entries: dict[Rule, np.ndarray]  # [examples, 2]: the hash and the line


def _lowest(hashes: Iterable[int]) -> list[int]:
    return sorted(hashes)[:DOCUMENTS_SHOWN]


def _counted_as(rule: Rule, counts: FilterCounts) -> Rule:
    step, reason = rule
    return (step, counts.steps[step].counted_as(reason)) if step in counts.steps else rule


class RejectSampler:
    def __init__(self) -> None:
        self._counts, self._seen = FilterCounts(), 0
        self._held: dict[Rule, dict[int, tuple[int, Example]]] = {}  # by hash: (its place among the dropped, itself)

    def _hold(self, step: str, content: str, example: Example) -> None:
        self._seen += 1
        checksum = zlib.crc32(content.encode(errors="replace"))
        self._held.setdefault((step, example.reason), {}).setdefault(checksum, (self._seen, example))

    def _trim(self) -> None:
        merged: dict[Rule, dict[int, tuple[int, Example]]] = defaultdict(dict)
        for rule, held in self._held.items():
            own = merged[_counted_as(rule, self._counts)]
            own.update({checksum: min(entry, own.get(checksum, entry)) for checksum, entry in held.items()})
        self._held = {rule: {checksum: own[checksum] for checksum in _lowest(own)} for rule, own in merged.items()}

    def add_unusable(self, file: int, records: Sequence[tuple[str, str, str]]) -> None:
        """(reason, id, URL) of each record that gave no document. It has no text, so it is chosen by its place."""
        for reason, record_id, url in records:
            self._hold(READING, f"{file} {record_id}", Example(file, record_id, url, reason, "", "", False))
        self._trim()

    def add(self, file: int, rejected: Sequence[Rejected], counts: FilterCounts) -> None:
        self._counts.add(counts)
        for document, step, reason, detail in rejected:
            text, cut = text_of(document), slice(CHARACTERS_SHOWN)
            shown = url_of(document)[cut], reason, detail[cut], text[cut]
            self._hold(step, "\n".join(document), Example(file, id_of(document), *shown, len(text) > CHARACTERS_SHOWN))
        self._trim()

    def store(self, path: Location) -> list[StoredRejects]:
        """Nothing, if no document was dropped."""
        if not self._held:
            return []
        examples = sorted(entry for held in self._held.values() for entry in held.values())
        lines = {place: line for line, (place, _) in enumerate(examples)}
        stores.write_bytes(path, "\n".join(json.dumps(example) for _, example in examples).encode())
        entries = {
            rule: np.array([(checksum, lines[place]) for checksum, (place, _) in held.items()], np.uint32)
            for rule, held in self._held.items()
        }
        return [StoredRejects(path, entries)]


def fetch_rejects(parts: Sequence[StoredRejects], counts: FilterCounts) -> dict[Rule, list[Example]]:
    """The whole corpus's sample. `parts` are in its order, and of equal texts the first is shown."""
    arrays: dict[Rule, list[tuple[int, np.ndarray]]] = defaultdict(list)
    for number, part in enumerate(parts):
        for rule, entries in part.entries.items():
            arrays[_counted_as(rule, counts)].append((number, entries))
    chosen: dict[Rule, list[tuple[int, int]]] = {}  # (part, line)
    for rule, own in arrays.items():
        numbers = np.repeat([number for number, _ in own], [len(entries) for _, entries in own])
        hashes, lines = np.concatenate([entries for _, entries in own]).T
        order = np.lexsort((lines, numbers, hashes))
        firsts = order[np.unique(hashes[order], return_index=True)[1][:DOCUMENTS_SHOWN]]
        chosen[rule] = sorted(zip(numbers[firsts].tolist(), lines[firsts].tolist(), strict=True))

    wanted: dict[int, list[int]] = defaultdict(list)
    for number, line in (place for places in chosen.values() for place in places):
        wanted[number].append(line)

    def fetch(number: int) -> dict[int, Example]:
        stored = stores.read_bytes(parts[number].path).split(b"\n")
        return {line: Example(*json.loads(stored[line])) for line in wanted[number]}

    with ThreadPoolExecutor(READING_THREADS) as pool:
        fetched = dict(zip(wanted, pool.map(fetch, wanted), strict=True))
    return {rule: [fetched[number][line] for number, line in places] for rule, places in chosen.items()}
