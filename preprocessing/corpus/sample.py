"""A slice of a corpus, on which settings can be tried quickly.

It is made of pieces from all over each source: a small file, or a large file's first sections. An archive can only be
read from its start, so a corpus that is one large file is judged by its beginning.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from typing import cast

import numpy as np

from bertforge.preprocessing import hashing
from bertforge.preprocessing.corpus.counts import ReadCounts
from bertforge.preprocessing.corpus.sources import Corpus, CorpusFile
from bertforge.preprocessing.corpus.splits import TRAIN, DocumentTable
from bertforge.preprocessing.readers.formats import cut_file
from bertforge.preprocessing.readers.sections import BROKEN_FILES, SECTION_CHARACTERS, Section

_KINDS_MEASURED, _FILES_MEASURED, _SECTIONS_MEASURED = 4, 3, 12  # of a source; of a kind; of a file


@dataclass(frozen=True, kw_only=True)
class CorpusSample(Corpus):
    megabytes: float  # that were asked for
    whole: Corpus
    stored_sizes: list[int]  # of its files, before they were cut

    @property
    def is_whole(self) -> bool:
        return self.size == self.whole.size

    def _bytes_read(self, counts: ReadCounts) -> np.ndarray:
        """By source, as stored. A file that was cut counts by the sections that it really gave."""
        sizes = np.zeros(len(self.source_names))
        for file, stored in zip(self.files, self.stored_sizes, strict=True):
            read = counts.files[file.index].section_sizes if file.index in counts.files else 0
            is_cut = file.most_text is not None and read >= file.most_text
            sizes[file.source] += min(file.size * read / file.text_size, stored) if is_cut else stored
        return sizes

    def statistics(self, counts: ReadCounts, table: DocumentTable) -> dict[str, int]:
        read = self._bytes_read(counts)
        whole = np.bincount([file.source for file in self.whole.files], [file.size for file in self.whole.files])
        kept = [(table.count(TRAIN, source), table.tokens(TRAIN, source)) for source in range(len(read))]
        documents, tokens = (whole / read) @ np.array(kept)
        return {
            "files": len(self.files),
            "bytes": round(read.sum()),
            "corpus_files": len(self.whole.files),
            "corpus_bytes": self.whole.size,
            "estimated_train_documents": round(documents),
            "estimated_train_tokens": round(tokens),
        }

    def lines(self, figures: dict[str, int], bytes_needed: Callable[[int], tuple[int, int]] | None) -> list[str]:
        """`bytes_needed(tokens)` is the size of the shards and of the temporary files."""
        if self.is_whole:
            return [f"sample_mb={self.megabytes:g} takes in the whole corpus"]
        read, whole, tokens = figures["bytes"], figures["corpus_bytes"], figures["estimated_train_tokens"]
        estimate = f"{_rounded(figures['estimated_train_documents']):,} documents, {_rounded(tokens):,} tokens"
        if bytes_needed:
            estimate += ", {} of shards, {} of temporary files".format(*map(_size, bytes_needed(tokens)))
        return [
            f"THIS IS A SAMPLE (sample_mb={self.megabytes:g}): about {_size(read)} of the corpus's {_size(whole)} as "
            f"stored ({100 * read / whole:.3g}%), from {len(self.files):,} of its {len(self.whole.files):,} files",
            "sample: the files are spread evenly over each source, and a large one gives only its start, in steps of "
            "about 1 MB of text. Duplicates are under-counted, as most copies of a document lie outside the sample",
            f"estimate for the whole corpus, too high by those duplicates: {estimate}",
        ]


def _rounded(count: int) -> int:
    return int(float(f"{count:.2g}"))


def _size(size: float) -> str:
    unit, name = next((one for one in ((1e12, "TB"), (1e9, "GB")) if size >= one[0]), (1e6, "MB"))
    return f"{float(f'{size / unit:.3g}'):g} {name}"


def _measure(file: CorpusFile) -> tuple[float, float]:
    """(stored bytes, the sections that they hold), from the file's start. Zeros if it is damaged."""
    first = first_position = size = 0  # a reader is always some way ahead, so the first section does not count
    sections = cut_file(file.path, replace(file.options, skip_bad=True))
    with closing(cast(Generator[Section, None, None], sections)):
        for section in sections:
            if section.dropped[BROKEN_FILES]:
                return 0, 0
            if (size := size + section.size) >= SECTION_CHARACTERS and not first:
                first, first_position = size, section.position
            elif size >= _SECTIONS_MEASURED * SECTION_CHARACTERS:
                return section.position - first_position, (size - first) / SECTION_CHARACTERS
    return file.size, size / SECTION_CHARACTERS


def _section_bytes(files: Sequence[CorpusFile]) -> np.ndarray:
    """For each file, the stored bytes that make a section. Only a few files of each kind are opened."""
    kinds: dict[str, list[int]] = defaultdict(list)
    for at, file in enumerate(files):
        kinds[file.path.suffix if file.path.suffix[1:2].isalpha() else ""].append(at)
    sizes = np.array([file.size for file in files])
    found = np.array([SECTION_CHARACTERS * file.size / max(file.text_size, 1) for file in files])
    for own in sorted(kinds.values(), key=lambda own: -sizes[own].sum())[:_KINDS_MEASURED]:
        ends = np.cumsum(sizes[own])
        spread = np.unique(np.searchsorted(ends, (np.arange(_FILES_MEASURED) + 0.5) / _FILES_MEASURED * ends[-1]))
        stored, sections = np.sum([_measure(files[own[at]]) for at in spread], axis=0)
        if stored > 0 and sections > 0:
            found[own] = stored / sections
    return found


def _pieces(sections: np.ndarray, share: float) -> np.ndarray:
    """How many pieces each file gives, so that every byte has the same chance. `sections` are the files' sizes."""
    ends = np.cumsum(share * np.maximum(sections, 1))  # the expected number of pieces, up to each file's end
    count = max(round(ends[-1]), 1)
    # One in each equal stretch, at a seeded place: a fixed step could hit the same file of every folder.
    places = np.arange(count) + share / 2 + (1 - share) * hashing.uniform(np.arange(count))
    return np.bincount(np.searchsorted(ends, places * ends[-1] / count), minlength=len(sections))


def _start_of(file: CorpusFile, wanted: int, sections: float) -> CorpusFile:
    if wanted >= sections:
        return file
    # A table's sections are a little short, which must not bring in one more.
    size, text_size = max(round(file.size * wanted / sections), 1), wanted * SECTION_CHARACTERS
    return replace(file, size=size, text_size=text_size, most_text=text_size - SECTION_CHARACTERS // 4)


def sample_of(corpus: Corpus, megabytes: float) -> CorpusSample:
    """About so much text, of which each source gives its share, and at least one piece."""
    sources = [
        [file for file in corpus.files if file.source == at and file.size] for at in range(len(corpus.source_names))
    ]
    sizes = [np.array([file.size for file in files]) for files in sources]
    sections = [own / _section_bytes(files) for own, files in zip(sizes, sources, strict=True)]
    share = megabytes * 1e6 / (SECTION_CHARACTERS * sum(own.sum() for own in sections))

    chosen: list[CorpusFile] = []
    stored_sizes = []
    for files, own in zip(sources, sections, strict=True) if share < 1 else ():
        pieces = _pieces(own, share)
        for at in np.flatnonzero(pieces):
            chosen.append(replace(_start_of(files[at], int(pieces[at]), own[at]), index=len(chosen)))
            stored_sizes.append(files[at].size)
    if share >= 1:
        chosen, stored_sizes = corpus.files, [file.size for file in corpus.files]
    given = {field.name: getattr(corpus, field.name) for field in fields(Corpus)}
    given["files"] = chosen
    return CorpusSample(**given, megabytes=megabytes, whole=corpus, stored_sizes=stored_sizes)
