"""Dropping documents that hold a part of a task's test set.

The sets become one sorted array of 64-bit hashes: of each run of `exclude_ngram` words, and of each shorter text whole.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bertforge.files.errors import UserError
from bertforge.files.finding import find_files
from bertforge.files.names import short_names
from bertforge.files.stores import Location, canonical
from bertforge.preprocessing.filters.base import Dropped, Filter, in_batches
from bertforge.preprocessing.filters.exclude_files import texts_in
from bertforge.preprocessing.filters.exclude_words import BLOCK_CHARACTERS, WORD, Words
from bertforge.preprocessing.readers.documents import Document, break_before
from bertforge.preprocessing.settings import PreprocessSettings

SHORTEST_TEXT = 8  # words. Fewer are too often a stock phrase
MOST_RUNS = 10_000_000  # distinct ones. A worker holds 12 bytes for each, and a table of up to 128 MB
_OVERLAP = 1 << 13  # characters, between the parts of a long text: more than the longest run has
_FILES_SHOWN = 20
_MARKUP = re.compile(r"(?i)-[lr][rsc]b-|<br ?/?>")  # the Penn Treebank's brackets, and IMDb's line breaks


class _HashSet:
    """Most lookups miss, and end at a table of flags, which is many times quicker than a search."""

    def __init__(self, hashes: np.ndarray) -> None:
        bits = min(max((32 * len(hashes)).bit_length(), 8), 26)
        self._hashes, self._shift = hashes, np.uint64(64 - bits)
        self._flags = np.zeros(1 << bits, bool)
        self._flags[hashes >> self._shift] = True

    def find(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(which of them are in the set, where in it)"""
        likely = np.flatnonzero(self._flags.take((wanted >> self._shift).view(np.int64)))
        places = np.searchsorted(self._hashes, wanted[likely]).clip(max=len(self._hashes) - 1)
        is_found = self._hashes[places] == wanted[likely]
        return likely[is_found], places[is_found]


@dataclass
class _TextCounts:
    """Of one file's texts."""

    long: int = 0
    whole: int = 0
    ignored: int = 0


def _blocks(texts: Iterable[str]) -> Iterator[list[str]]:
    return in_batches(texts, lambda text: len(text) + 1, BLOCK_CHARACTERS)


@dataclass(eq=False)
class Exclusion:
    ngram: int
    files: dict[str, _TextCounts]  # by name
    hashes: np.ndarray  # sorted
    owners: np.ndarray  # for each hash, the first of the files that has it
    openings: np.ndarray  # the sorted hashes of the first words of the texts that are looked for whole
    whole_lengths: list[int]  # of those texts
    name = "exclude"

    @property
    def settings(self) -> dict[str, Any]:
        return {"ngram": self.ngram, "fingerprint": hashlib.sha256(self.hashes.data).hexdigest()[:16]}

    @cached_property
    def _sets(self) -> tuple[_HashSet, _HashSet]:
        return _HashSet(self.hashes), _HashSet(self.openings)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sets"}

    def _matches(self, words: Words) -> np.ndarray:
        """[3, matches]: their first words, stops and files."""
        known, openings = self._sets
        spans = [words.runs(self.ngram)]
        if self.whole_lengths:
            firsts, stops = words.runs(SHORTEST_TEXT)
            firsts = firsts[openings.find(words.hashes(firsts, stops))[0]]
            for length in self.whole_lengths if len(firsts) else ():
                own = firsts[firsts + length <= words.text_stops[firsts]]
                spans.append((own, own + length))
        matches = []
        for firsts, stops in spans:
            found, places = known.find(words.hashes(firsts, stops))
            matches.append(np.stack([firsts[found], stops[found], self.owners[places]]))
        return np.concatenate(matches, axis=1)

    def __call__(self, documents: Sequence[Document], language: str, notes: Counter[str]) -> list[Document | Dropped]:
        verdicts: list[Document | Dropped] = list(documents)
        names, done = list(self.files), 0
        for block in _blocks(map("\n".join, documents)):
            matches = self._matches(words := Words(block))
            firsts, stops, owners = matches[:, np.argsort(matches[0], kind="stable")]
            quoting, earliest = np.unique(np.searchsorted(words.bounds, firsts, side="right") - 1, return_index=True)
            for at, match in zip(quoting, earliest, strict=True):
                shared = words.shown(firsts[match], stops[match])
                verdicts[done + at] = Dropped(f"quotes {names[owners[match]]}", shared)
            done += len(block)
        return verdicts

    def lines(self) -> list[str]:
        """For the report: what is looked for, and what is not."""
        shortest, lines = min(SHORTEST_TEXT, self.ngram), []
        for name, counts in list(self.files.items())[:_FILES_SHOWN] + self._other_files():
            whole = f"{counts.whole:,} shorter ones whole; " if shortest < self.ngram else ""
            lines.append(
                f"exclude: {name}: {counts.long:,} texts are looked for by any {self.ngram} words in a row; {whole}"
                f"{counts.ignored:,} not at all (under {shortest} words, or mostly numbers)"
            )
        return lines

    def _other_files(self) -> list[tuple[str, _TextCounts]]:
        others = [(one.long, one.whole, one.ignored) for one in list(self.files.values())[_FILES_SHOWN:]]
        return [(f"{len(others):,} more files", _TextCounts(*map(sum, zip(*others, strict=True))))] if others else []


def _parts(texts: Iterable[str]) -> Iterator[str]:
    """Those that may be prose, which a label or an id is not. A very long one comes in overlapping parts."""
    for text in texts:
        if " " not in text.strip() and text.isascii() and "\n" not in text:
            continue
        text, start = _MARKUP.sub(" ", text), 0
        while len(text) - start > 2 * BLOCK_CHARACTERS:
            stop = break_before(text, start, start + BLOCK_CHARACTERS)
            yield text[start:stop]
            start = break_before(text, stop - 3 * _OVERLAP, stop - _OVERLAP)
        yield text[start:]


class _Builder:
    def __init__(self, ngram: int) -> None:
        self._ngram, self._files = ngram, dict[str, _TextCounts]()
        self._hashes, self._owners = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint32)]
        self._openings, self._whole_lengths, self._unmerged = [np.zeros(0, np.uint64)], set[int](), 0

    def _merge(self) -> None:
        hashes, firsts = np.unique(np.concatenate(self._hashes), return_index=True)
        self._hashes, self._owners, self._unmerged = [hashes], [np.concatenate(self._owners)[firsts]], 0
        self._openings = [np.unique(np.concatenate(self._openings))]
        if len(hashes) > MOST_RUNS:
            raise UserError(
                f"exclude: with {list(self._files)[-1]}, the files have over {MOST_RUNS:,} distinct runs of words, "
                "which is the limit. Name only dev and test sets, and no training sets."
            )

    def _add_block(self, texts: list[str], counts: _TextCounts) -> None:
        words = Words(texts)
        firsts, stops = words.runs(self._ngram)
        is_prose = ~words.are_mostly_numbers(firsts, stops)  # a calendar or a list of pages is in every crawl
        firsts, stops = firsts[is_prose], stops[is_prose]
        starts, ends, weights = words.bounds[:-1], words.bounds[1:], np.diff(words.weight_before[words.bounds])
        is_whole = (weights >= WORD * SHORTEST_TEXT) & (weights < WORD * self._ngram)
        is_whole &= ~words.are_mostly_numbers(starts, ends)
        starts, ends = starts[is_whole], ends[is_whole]

        hashes = words.hashes(np.concatenate([firsts, starts]), np.concatenate([stops, ends]))
        self._hashes.append(hashes)
        self._owners.append(np.full(len(hashes), len(self._files) - 1, np.uint32))
        opening_ends = np.searchsorted(words.weight_before, words.weight_before[starts] + WORD * SHORTEST_TEXT)
        self._openings.append(words.hashes(starts, opening_ends))
        self._whole_lengths.update((ends - starts).tolist())
        long = len(np.unique(words.text_stops[firsts]))
        counts.long, counts.whole = counts.long + long, counts.whole + len(starts)
        counts.ignored += len(texts) - long - len(starts)
        self._unmerged += len(hashes)
        if self._unmerged > MOST_RUNS // 4:
            self._merge()

    def add(self, name: str, path: Location) -> bool:
        """Returns whether the file has anything to look for."""
        counts = self._files[name] = _TextCounts()
        for block in _blocks(_parts(texts_in(path))):
            self._add_block(block, counts)
        return bool(counts.long or counts.whole)

    def built(self) -> Exclusion:
        self._merge()
        arrays = self._hashes[0], self._owners[0], self._openings[0]
        return Exclusion(self._ngram, self._files, *arrays, sorted(self._whole_lengths))


def exclusion_filters(settings: PreprocessSettings) -> list[Filter]:
    """Reads all the files, so a bad one stops the job before it starts."""
    if not settings.exclude:
        return []
    found = {given: find_files("exclude", [given])[0] for given in settings.exclude}
    paths = list({canonical(path): path for own in found.values() for path in own}.values())
    builder, named = _Builder(settings.exclude_ngram), dict(zip(short_names(paths), paths, strict=True))
    usable = {canonical(path) for name, path in sorted(named.items()) if builder.add(name, path)}
    for given, own in found.items():
        if usable.isdisjoint(map(canonical, own)):
            shortest = min(SHORTEST_TEXT, settings.exclude_ngram)
            raise UserError(
                f"exclude={given} has no text of {shortest} words or more, so it would drop nothing. Name a task's dev "
                "or test set, or lower exclude_ngram."
            )
    return [builder.built()]
