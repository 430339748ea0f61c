"""What was read and what was left out, counted by each work item and summed by the job."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bertforge.preprocessing.corpus import languages
from bertforge.preprocessing.corpus.sources import CorpusFile
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.readers.documents import Document
from bertforge.preprocessing.readers.formats import parse_section

_FAULTS_SHOWN = 10


@dataclass
class ReadCounts:
    layouts: dict[int, str] = field(default_factory=dict)  # by file
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    faults: list[str] = field(default_factory=list)
    mended: int = 0  # paragraphs

    @classmethod
    def sum(cls, parts: Iterable["ReadCounts"]) -> "ReadCounts":
        total = cls()
        for part in parts:
            total.layouts |= part.layouts
            total.dropped += part.dropped
            total.faults = (total.faults + part.faults)[:_FAULTS_SHOWN]
            total.mended += part.mended
        return total

    def read(self, item: WorkItem) -> Iterator[tuple[CorpusFile, list[Document]]]:
        """The documents of each section that has some."""
        for file, section in item.sections():
            documents = parse_section(section, file.options)
            self.layouts[file.index] = str(section.layout)
            self.dropped += section.dropped
            self.faults = (self.faults + section.faults)[:_FAULTS_SHOWN]
            self.mended += sum(map(languages.mend_letters, documents))
            if documents:
                yield file, documents

    def lines(self) -> list[str]:
        kinds = sorted(Counter(self.layouts.values()).items())
        lines = [f"read {count:,} file{'s' if count > 1 else ''} as {kind}" for kind, count in kinds]
        lines += [f"left out: {count:,} {reason}" for reason, count in sorted(self.dropped.items())]
        if self.mended:
            lines.append(f"mended the garbled letters of {self.mended:,} paragraphs")
        return lines


@dataclass
class TokenBlock:
    """One record batch of tokenized documents on disk, with what the job must know of each document."""

    path: Path
    batch: int
    file_indexes: np.ndarray
    lengths: np.ndarray
    hashes: np.ndarray


@dataclass
class Tokenized:
    source: int
    counts: np.ndarray  # by id
    blocks: list[TokenBlock] = field(default_factory=list)
    read_counts: ReadCounts = field(default_factory=ReadCounts)
    languages: Counter[str] = field(default_factory=Counter)  # bytes of text
    sentences: int = 0
    one_sentence_documents: int = 0
    sampled_lines: Counter[str] = field(default_factory=Counter)  # in how many of the sampled documents each is
    sampled_documents: int = 0
