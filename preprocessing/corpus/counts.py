"""What was read and what was left out, counted by each work item and summed by the job."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bertforge.files.names import names_within
from bertforge.files.stores import Location
from bertforge.files.tables.records import listed, visible_length
from bertforge.preprocessing.corpus.rejects import RejectSampler, StoredRejects
from bertforge.preprocessing.corpus.sources import Corpus, CorpusFile
from bertforge.preprocessing.corpus.token_counts import PackedCounts
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.filters.applying import FilterCounts, apply_filters, characters_in
from bertforge.preprocessing.filters.base import Filter
from bertforge.preprocessing.readers.cleaning import CHANGES
from bertforge.preprocessing.readers.documents import Document
from bertforge.preprocessing.readers.fields import check_guessed_field
from bertforge.preprocessing.readers.formats import parse_section
from bertforge.preprocessing.readers.sections import BROKEN_FILES, Layout, Section

_FAULTS_SHOWN, _FILES_SHOWN = 10, 5
NO_TOKEN = "documents with no token"
# What a reader leaves out is counted in many units. A reason with one of these words counts would-be documents.
_OF_DOCUMENTS = re.compile(r"\b(documents|records|pages|articles|redirects|rows)\b")


@dataclass
class FileCounts:
    """Sizes are in characters, without spaces and line ends."""

    layout: Layout
    read: int = 0
    kept: int = 0
    unread: Counter[str] = field(default_factory=Counter)  # prose, by its field or the reason
    is_damaged: bool = False
    doubt: str | None = None
    section_sizes: int = 0  # as the file was cut, with any markup and spaces
    name: str = ""

    @classmethod
    def of(cls, section: Section, documents: list[Document], size: int) -> "FileCounts":
        read = visible_length(section.text) + sum(map(visible_length, section.texts))
        kept = sum(map(characters_in, documents))
        layout = replace(section.layout, details=None)
        return cls(layout, read, kept, section.unread, bool(section.dropped[BROKEN_FILES]), section.doubt, size)

    def add(self, later: "FileCounts") -> "FileCounts":
        layout = self.layout if self.layout.text_field else later.layout
        sizes = self.read + later.read, self.kept + later.kept, self.unread + later.unread
        faults = self.is_damaged or later.is_damaged, self.doubt or later.doubt
        return FileCounts(layout, *sizes, *faults, self.section_sizes + later.section_sizes)

    @property
    def share(self) -> float:
        whole = self.read + self.unread.total()
        return min(self.kept / whole, 1) if whole else float(not self.is_damaged)

    def __str__(self) -> str:
        unread = [name for name, size in self.unread.most_common(3) if size > 0.01 * self.read]
        where = f"; not read: {listed(unread)}" if unread else ""
        damage = " before the damage" if self.is_damaged else ""
        return f"{self.name}: kept {math.floor(1000 * self.share) / 10:g}% of its text{damage}{where}"


@dataclass
class SourceCounts:
    """A source's way from its files to the end of the filters."""

    characters: int = 0  # in its files
    unusable: Counter[str] = field(default_factory=Counter)  # records that gave no document, by reason
    documents: int = 0  # that the readers gave
    document_characters: int = 0
    filtered: FilterCounts = field(default_factory=FilterCounts)

    def add(self, other: "SourceCounts") -> None:
        self.characters += other.characters
        self.unusable.update(other.unusable)
        self.documents += other.documents
        self.document_characters += other.document_characters
        self.filtered.add(other.filtered)


def file_names(corpus: Corpus) -> list[str]:
    """Each file's name within its source, so that a report is the same wherever the sources lie."""
    names = []
    for source, files in itertools.groupby(corpus.files, key=lambda file: file.source):
        prefix = f"{corpus.source_names[source]}/" if len(corpus.source_names) > 1 else ""
        names += [prefix + name for name in names_within([file.path for file in files])]
    return names


@dataclass
class ReadCounts:
    files: dict[int, FileCounts] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    changed: Counter[str] = field(default_factory=Counter)  # by the key under `clean`
    faults: list[str] = field(default_factory=list)
    sources: dict[int, SourceCounts] = field(default_factory=dict)
    members: Counter[str] = field(default_factory=Counter)  # of archives, by how they were read
    rejects: list[StoredRejects] = field(default_factory=list)

    def _add(self, other: "ReadCounts") -> None:
        for index, counts in other.files.items():
            self.files[index] = self.files[index].add(counts) if index in self.files else counts
        self.dropped += other.dropped
        self.changed += other.changed
        self.members += other.members
        self.faults = (self.faults + other.faults)[:_FAULTS_SHOWN]
        for source, own in other.sources.items():
            self.sources.setdefault(source, SourceCounts()).add(own)
        self.rejects += other.rejects

    @classmethod
    def sum(cls, parts: Iterable["ReadCounts"], corpus: Corpus) -> "ReadCounts":
        """Of the whole corpus. Stops the job if a guess has proved wrong."""
        total = cls(sources={source: SourceCounts() for source in range(len(corpus.source_names))})
        for part in parts:
            total._add(part)
        names = file_names(corpus)
        for index, counts in total.files.items():
            file, field_name = corpus.files[index], counts.layout.text_field
            if field_name and file.options.text_field == "auto":
                check_guessed_field(file.path, field_name, counts.read, counts.unread)
            counts.name = names[index]
        total.dropped["empty files"] += sum(not file.size for file in corpus.files)
        return total

    def read(self, item: WorkItem, filters: Sequence[Filter] = ()) -> Iterator[tuple[CorpusFile, list[Document]]]:
        """The documents that the filters keep, of each section that has some."""
        sampler = RejectSampler()
        for file, section in item.sections():
            size, documents = section.size, parse_section(section, file.options)
            counts = FileCounts.of(section, documents, size)
            kept, filtered = documents, FilterCounts(len(documents), counts.kept)
            sampler.add_unusable(file.index, section.left_out)
            if filters:
                kept, rejected, filtered = apply_filters(documents, filters, file.options.language)
                sampler.add(file.index, rejected, filtered)
            unusable = Counter(
                {reason: n for reason, n in section.dropped.items() if n and _OF_DOCUMENTS.search(reason)}
            )
            source = SourceCounts(counts.read + counts.unread.total(), unusable, len(documents), counts.kept, filtered)
            files = {file.index: counts} if section.layout.format != "none" else {}  # one that was passed over
            self._add(
                ReadCounts(
                    files, section.dropped, section.changed, section.faults, {file.source: source}, section.members
                )
            )
            if kept:
                yield file, kept
        self.rejects += sampler.store(item.scratch / f"dropped-{item.name}.jsonl")

    def file_lines(self) -> list[str]:
        return [str(self.files[index]) for index in sorted(self.files)]

    def lines(self) -> list[str]:
        kinds = sorted(Counter(str(counts.layout) for counts in self.files.values()).items())
        lines = [f"read {count:,} file{'s' if count > 1 else ''} as {kind}" for kind, count in kinds]
        for kind, count in sorted(self.members.items()):
            lines.append(f"read {count:,} member{'s' if count > 1 else ''} of archives as {kind}")
        least = sorted(self.files.values(), key=lambda counts: counts.share)
        lines += map(str, least[:_FILES_SHOWN])
        if others := least[_FILES_SHOWN:]:
            lines.append(f"{len(others):,} more files kept {math.floor(100 * others[0].share)}% or more")
        lines += [f"left out: {count:,} {reason}" for reason, count in sorted(self.dropped.items()) if count]
        for key, count in sorted(self.changed.items()):
            lines.append(f"changed: {CHANGES[key].format(count)} (clean.{key}=false turns this off)")
        return lines

    def doubts(self) -> list[str]:
        doubts = [f"{counts.name} {counts.doubt}" for _, counts in sorted(self.files.items()) if counts.doubt]
        more = f"{len(doubts) - _FILES_SHOWN:,} more files are not UTF-8 either"
        return [*doubts[:_FILES_SHOWN], *[more] * (len(doubts) > _FILES_SHOWN)]


@dataclass
class TokenBlock:
    """One record batch of tokenized documents on disk, with what the job must know of each document."""

    path: Location
    batch: int
    file_indexes: np.ndarray
    lengths: np.ndarray
    hashes: np.ndarray


@dataclass
class Tokenized:
    source: int
    counts: PackedCounts  # by id
    blocks: list[TokenBlock] = field(default_factory=list)
    read_counts: ReadCounts = field(default_factory=ReadCounts)
    languages: Counter[str] = field(default_factory=Counter)  # bytes of text
    words: int = 0
    sentences: int = 0
    one_sentence_documents: int = 0
    sampled_lines: Counter[str] = field(default_factory=Counter)  # in how many of the sampled documents each is
    sampled_documents: int = 0
