"""What the corpus turned out to be: figures for the manifest, a report for its owner, and warnings."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bertforge.files.errors import UserError
from bertforge.preprocessing.corpus import splits
from bertforge.preprocessing.corpus.counts import ReadCounts, Tokenized
from bertforge.preprocessing.corpus.sample import CorpusSample
from bertforge.preprocessing.corpus.sources import Corpus
from bertforge.preprocessing.corpus.splits import DUPLICATE, NEAR_DUPLICATE, TRAIN, VALIDATION, DocumentTable
from bertforge.preprocessing.filters.base import Filter
from bertforge.preprocessing.filters.exclude import Exclusion
from bertforge.preprocessing.readers.formats import TAG
from bertforge.preprocessing.report import funnel
from bertforge.preprocessing.report.dropped_files import dropped_files
from bertforge.preprocessing.report.funnel import Funnel
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.tokenizer.byte_level import ByteLevelTokenizer
from bertforge.preprocessing.tokenizer.encoding import Tokenizer

log = logging.getLogger(__name__)

_WORRYING_UNKNOWN_SHARE, _WORRYING_TOKENS_A_WORD, _WORRYING_REPEATS = 0.02, 2.0, 4
_USUAL_LONGEST_ROW, _WORRYING_LONG_SHARE = 1024, 0.1
_NAMES_SHOWN = 20


def check_usable(table: DocumentTable, corpus: Corpus, settings: PreprocessSettings) -> None:
    usable = int(np.count_nonzero((table.splits == TRAIN) & (table.lengths > 1)))
    if usable < splits.documents_needed(settings) and settings.pairs != "none":
        is_narrowed = settings.filters or settings.keep_languages or settings.exclude or settings.sample_mb
        more = "Let the filters or the sample keep more" if is_narrowed else "Add text"
        raise UserError(
            f"{corpus.described} gives {usable} distinct document{'' if usable == 1 else 's'} of two "
            f"tokens or more, too few for pairs={settings.pairs}, which needs {splits.documents_needed(settings)}. "
            f"{more}, set format= if its documents were not told apart, or use pairs=none."
        )


def passed_over(corpus: Corpus) -> list[str]:
    names = [path.name for path in corpus.passed_over]
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return [f"skipped as index, checksum or README files: {', '.join(names[:_NAMES_SHOWN])}{more}"] if names else []


def report_reading(corpus: Corpus, counts: ReadCounts) -> None:
    """Tells what was read and left out, for a command that writes no report."""
    by_source = {name: funnel.reading_funnel(counts, source) for source, name in enumerate(corpus.source_names)}
    table = funnel.funnel_lines(funnel.reading_funnel(counts), by_source, counts)
    log.info("\n".join([*passed_over(corpus), *counts.lines(), *table]))
    for fault in counts.faults:
        log.warning("skipped: %s", fault)
    for warning in counts.doubts() + funnel.funnel_warnings(corpus, counts):
        log.warning(warning)


@dataclass
class CorpusReport:
    corpus: Corpus
    settings: PreprocessSettings
    tokenizer: Tokenizer
    parts: list[Tokenized]
    table: DocumentTable
    repeats: np.ndarray
    filters: Sequence[Filter] = ()
    bytes_needed: Callable[[int], tuple[int, int]] | None = None  # for so many tokens: (shards, temporary files)

    def __post_init__(self) -> None:
        self.read_counts = ReadCounts.sum((part.read_counts for part in self.parts), self.corpus)
        self._counts = np.zeros((len(self.repeats), len(self.tokenizer)), np.int64)
        self._languages: list[Counter[str]] = [Counter() for _ in self.repeats]
        self._lines: Counter[str] = Counter()
        self._words = [0] * len(self.repeats)
        for part in self.parts:
            self._counts[part.source] += part.counts
            self._languages[part.source] += part.languages
            self._words[part.source] += part.words
            self._lines.update(part.sampled_lines)
        self._sampled = sum(part.sampled_documents for part in self.parts)
        if not self._counts[:, self.tokenizer.is_ordinary].any():
            tokenizer = self.settings.tokenizer
            raise UserError(f"tokenizer={tokenizer} knows no word of this corpus. Make one with `bertforge vocab`.")

    def _source(self, source: int) -> dict[str, Any]:
        counts, languages = self._counts[source], self._languages[source]
        shares = {code: round(size / languages.total(), 2) for code, size in sorted(languages.items())}
        return {
            "documents": int(np.count_nonzero(self.table.sources == source)),
            "tokens": int(counts.sum()),
            "unknown_share": round(float(counts[self.tokenizer.unk] / max(counts.sum(), 1)), 5),
            "pieces_per_word": round(float(counts.sum() / max(self._words[source], 1)), 2),
            "languages": {code: share for code, share in sorted(shares.items(), key=lambda x: -x[1]) if share},
            "repeats_per_pass": round(float(self.repeats[source]), 4),
        }

    def funnel(self, source: int | None = None) -> Funnel:
        return funnel.reading_funnel(self.read_counts, source) + funnel.token_funnel(self.parts, self.table, source)

    @cached_property
    def _funnels(self) -> dict[str, Funnel]:
        return {name: self.funnel(source) for source, name in enumerate(self.corpus.source_names)}

    def _optional_statistics(self) -> dict[str, Any]:
        """Only with the keys that they are about, so that other jobs' manifests stay the same bytes."""
        figures: dict[str, Any] = {}
        if self.settings.dedup == "near":
            figures["near_duplicate_documents"] = self.table.count(NEAR_DUPLICATE)
        if isinstance(self.corpus, CorpusSample):
            figures["sample"] = self.corpus.statistics(self.read_counts, self.table)
        if figures or any(own.filtered.steps for own in self.read_counts.sources.values()):
            figures["funnel"] = {name: funnel.funnel_entries(own) for name, own in self._funnels.items()}
        return figures

    def statistics(self) -> dict[str, Any]:
        table, mixed = self.table, self.repeats @ self._counts
        ordinary = mixed[self.tokenizer.is_ordinary & (mixed > 0)]
        percentiles = np.percentile(table.lengths, [10, 50, 90, 100], method="nearest").tolist()
        return {
            "fingerprint": table.fingerprint,
            "documents": len(table.ids),
            "duplicate_documents": table.count(DUPLICATE),
            "validation_documents": table.count(VALIDATION),
            "one_sentence_documents": sum(part.one_sentence_documents for part in self.parts),
            "document_tokens": dict(zip(("10%", "median", "90%", "longest"), percentiles, strict=True)),
            "sentences": sum(part.sentences for part in self.parts),
            "tokens": int(self._counts.sum()),
            "unknown_tokens": int(self._counts[:, self.tokenizer.unk].sum()),
            "unigram_loss": round(float(ordinary @ np.log(ordinary.sum() / ordinary) / ordinary.sum()), 4),
            "train_tokens": table.tokens(TRAIN),
            "validation_tokens": table.tokens(VALIDATION),
            "left_out": dict(sorted((+self.read_counts.dropped).items())),
            "sources": {name: self._source(source) for source, name in enumerate(self.corpus.source_names)},
        } | self._optional_statistics()

    def _repeated_lines(self) -> list[tuple[str, int]]:
        """Those in at least one in a hundred of the sampled documents, and in five."""
        repeated = [(line, count) for line, count in self._lines.items() if count >= max(5, self._sampled / 100)]
        return sorted(repeated, key=lambda entry: (-entry[1], entry[0]))

    def lines(self) -> list[str]:
        figures = self.statistics()
        lines = self.corpus.lines(figures["sample"], self.bytes_needed) if isinstance(self.corpus, CorpusSample) else []
        lines += [*passed_over(self.corpus), *self.read_counts.lines()]
        lines += funnel.funnel_lines(self.funnel(), self._funnels, self.read_counts)
        lines += [line for one in self.filters if isinstance(one, Exclusion) for line in one.lines()]
        for name, one in figures["sources"].items():
            languages = ", ".join(f"{code} {share:.0%}" for code, share in one["languages"].items())
            sizes = f"{one['documents']:,} documents, {one['tokens']:,} tokens"
            fit = f"{one['unknown_share']:.3%} {self.tokenizer.names['unk']}, {one['pieces_per_word']} tokens a word"
            repeats = f"; each pass takes it {one['repeats_per_pass']:.3g} times" if self.corpus.weights else ""
            lines.append(f"{name}: language={languages}; {sizes}, {fit}{repeats}")
        duplicates = figures["duplicate_documents"] + figures.get("near_duplicate_documents", 0)
        lengths = ", ".join(f"{name} {tokens:,}" for name, tokens in figures["document_tokens"].items())
        lines += [
            "{documents:,} documents ({duplicates:,} dropped as duplicates, {validation_documents:,} held "
            "out), {sentences:,} sentences, {tokens:,} tokens".format(duplicates=duplicates, **figures),
            f"tokens a document: {lengths}; a sentence: {figures['tokens'] / figures['sentences']:.1f} on average",
        ]
        for line, count in self._repeated_lines()[:5]:
            shown = "".join(character if character.isprintable() else " " for character in line)
            lines.append(f'repeated line, in {count / self._sampled:.0%} of the documents: "{shown}"')
        return lines

    def _source_warnings(self, name: str, one: dict[str, Any]) -> list[str]:
        warnings, remedy = [], "Train a vocabulary on it with `bertforge vocab`, or use a multilingual one"
        language, passes = next(iter(one["languages"]), "en"), one["repeats_per_pass"] * self.settings.dupe_factor
        if one["unknown_share"] > _WORRYING_UNKNOWN_SHARE:
            warnings.append(f"{one['unknown_share']:.1%} of the tokens are {self.tokenizer.names['unk']}. {remedy}")
        if one["pieces_per_word"] > _WORRYING_TOKENS_A_WORD and not self.tokenizer.segments:
            warnings.append(f"the vocabulary spells its words out, in {one['pieces_per_word']} tokens each. {remedy}")
        if language not in ("en", "zh") and self.tokenizer.normalization["strip_accents"]:
            warnings.append(
                f"the text is in language {language}, and the tokenizer strips accents, which may merge its letters. "
                "`bertforge vocab strip_accents=false` keeps them"
            )
        if one["repeats_per_pass"] > _WORRYING_REPEATS:
            warnings.append(f"its weight repeats it {passes:,.0f} times in the shards, so a model may memorise it")
        if passes < 0.99:
            warnings.append(f"its weight leaves {1 - passes:.0%} of it out of the shards. Raise dupe_factor to use it")
        return [f"{name}: {warning}" for warning in warnings]

    def dropped_samples(self) -> dict[str, str]:
        """The files of `out/dropped`, by name. It reads the token files, which are gone after scatter."""
        blocks = [block for part in self.parts for block in part.blocks]
        return dropped_files(self.corpus, self.read_counts, blocks, self.table, self.tokenizer)

    def _length_warnings(self) -> list[str]:
        """A row never spans two documents, so only long documents teach a model long contexts."""
        seq_len, lengths = max(self.settings.seq_len), self.table.lengths[self.table.splits == TRAIN]
        weights = lengths * self.repeats[self.table.sources[self.table.splits == TRAIN]]
        share = weights[lengths > seq_len / 2].sum() / weights.sum()
        if seq_len <= _USUAL_LONGEST_ROW or share >= _WORRYING_LONG_SHARE:
            return []
        return [
            f"only {share:.0%} of the tokens are in documents of over {seq_len // 2:,} tokens, so few rows come near "
            f"seq_len={seq_len}. Add a source of long documents, such as books, or give it more weight"
        ]

    def warnings(self) -> list[str]:
        figures, settings = self.statistics(), self.settings
        warnings = [text for name, one in figures["sources"].items() for text in self._source_warnings(name, one)]
        warnings += self.read_counts.doubts() + self._length_warnings()
        warnings += funnel.funnel_warnings(self.corpus, self.read_counts, self.table)
        if isinstance(self.corpus, CorpusSample) and not self.corpus.is_whole:
            warnings.append(
                "these shards hold only a sample. For the whole corpus, drop sample_mb and name another out"
            )
        if isinstance(self.tokenizer, ByteLevelTokenizer) and (missing := self.tokenizer.missing_bytes):
            warnings.append(
                f"tokenizer={settings.tokenizer} has no token for {len(missing)} of the bytes, and drops them from the "
                "text. `bertforge vocab kind=bytelevel` makes one that has them all"
            )
        if (share := sum(n for line, n in self._lines.items() if TAG.search(line)) / max(self._lines.total(), 1)) > 0.2:
            warnings.append(
                f"about {share:.0%} of the lines have HTML tags, which are trained on. Give the pages as .html or "
                "WARC files, whose main text is extracted, or remove the tags first"
            )
        if (share := figures["one_sentence_documents"] / figures["documents"]) > 0.5 and settings.pairs != "none":
            warnings.append(
                f"{share:.0%} of the documents are one sentence, so pairs={settings.pairs} mostly joins halves of a "
                "sentence. Use pairs=none, or set format= if the documents were not told apart rightly"
            )
        if (share := figures["duplicate_documents"] / figures["documents"]) > 0.3:
            warnings.append(f"{share:.0%} of the documents are duplicates. Is the corpus in input twice?")
        repeated = sum(len(line) * count for line, count in self._repeated_lines())
        if (share := repeated / max(sum(len(line) * count for line, count in self._lines.items()), 1)) > 0.1:
            warnings.append(
                f"about {share:.0%} of the lines recur in many documents. If they are boilerplate, filters=[c4] "
                "removes menus and notices. Remove any other lines first"
            )
        if not figures["validation_documents"] and settings.validation_share and settings.validation_tokens:
            warnings.append("no documents could be held out, so validation is empty; raise validation_share")
        return warnings
