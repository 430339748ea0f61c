"""Passing a batch of documents through the filters, and counting what each of them takes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bertforge.files.tables.records import visible_length
from bertforge.preprocessing.filters.base import Dropped, Filter
from bertforge.preprocessing.readers.documents import Document

MOST_REASONS, LONGEST_REASON = 100, 120  # for each step; characters
OTHER_REASONS, LINES_REMOVED, NO_TEXT_LEFT = "other reasons", "lines removed", "no text left"


class Rejected(NamedTuple):
    document: Document  # as it reached the step
    step: str
    reason: str
    detail: str


def characters_in(document: Document) -> int:
    """Without spaces and line ends, which is how a file's text is measured too."""
    return visible_length("".join(document))


def one_line(text: str, longest: int = LONGEST_REASON) -> str:
    """A user's text as it can stand in a report."""
    if len(text) > longest:
        text = f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}"
    return text if text.isprintable() else "".join(one if one.isprintable() else " " for one in text)


def _surplus(reasons: Collection[str]) -> list[str]:
    """A filter that puts a figure in its reason has no end of them.

    Which ones stay depends on their spelling and not on their counts, so every division of the work keeps the same.
    """
    if len(reasons) <= MOST_REASONS:
        return []
    named = (reason for reason in reasons if reason != OTHER_REASONS)
    return sorted(named, key=lambda reason: (any(map(str.isdigit, reason)), reason))[MOST_REASONS:]


def _fold(*counters: Counter[str]) -> None:
    """The counters have the same reasons."""
    for reason in _surplus(counters[0]):
        for counter in counters:
            counter[OTHER_REASONS] += counter.pop(reason, 0)


@dataclass
class StepCounts:
    """What one step has taken."""

    documents: Counter[str] = field(default_factory=Counter)  # by reason
    characters: Counter[str] = field(default_factory=Counter)  # of those
    trimmed: int = 0  # characters taken out of the documents that it kept
    notes: Counter[str] = field(default_factory=Counter)

    def add(self, other: "StepCounts") -> None:
        self.documents.update(other.documents)
        self.characters.update(other.characters)
        self.trimmed += other.trimmed
        self.notes.update(other.notes)
        _fold(self.documents, self.characters)
        _fold(self.notes)

    def counted_as(self, reason: str) -> str:
        return reason if reason in self.documents else OTHER_REASONS


@dataclass
class FilterCounts:
    """What has come out of the filters, and what they have taken."""

    documents: int = 0
    characters: int = 0
    steps: dict[str, StepCounts] = field(default_factory=dict)  # by the filter's name, in their order

    def add(self, other: "FilterCounts") -> None:
        self.documents += other.documents
        self.characters += other.characters
        for name, counts in other.steps.items():
            self.steps.setdefault(name, StepCounts()).add(counts)

    @classmethod
    def sum(cls, parts: Iterable["FilterCounts"]) -> "FilterCounts":
        total = cls()
        for part in parts:
            total.add(part)
        return total


class Filtered(NamedTuple):
    kept: list[Document]
    rejected: list[Rejected]
    counts: FilterCounts


def apply_filters(documents: Sequence[Document], filters: Sequence[Filter], language: str = "auto") -> Filtered:
    """Each filter sees what the one before it has kept."""
    kept, sizes = list(documents), list(map(characters_in, documents))
    rejected: list[Rejected] = []
    steps: dict[str, StepCounts] = defaultdict(StepCounts)
    for one in filters:
        counts, notes = StepCounts(), Counter[str]()
        verdicts = list(zip(kept, sizes, one(kept, language, notes) if kept else [], strict=True))
        kept, sizes = [], []
        for document, size, verdict in verdicts:
            if isinstance(verdict, Dropped) or not any(verdict):
                dropped = verdict if isinstance(verdict, Dropped) else Dropped(NO_TEXT_LEFT)
                reason = one_line(dropped.reason)
                counts.documents[reason] += 1
                counts.characters[reason] += size
                rejected.append(Rejected(document, one.name, reason, dropped.detail))
            else:
                kept.append(verdict)
                sizes.append(characters_in(verdict))
                counts.trimmed += size - sizes[-1]
        for note, count in (+notes).items():
            counts.notes[one_line(note, 2 * LONGEST_REASON)] += count
        steps[one.name].add(counts)
    return Filtered(kept, rejected, FilterCounts(len(kept), sum(sizes), dict(steps)))
