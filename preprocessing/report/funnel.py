"""The funnel: what was read, what each step took and why, and what is left.

Each total is counted where it arises, and not worked out from the rows above, so a loss that nobody counted shows.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bertforge.files.errors import UserError
from bertforge.preprocessing.corpus import splits
from bertforge.preprocessing.corpus.counts import NO_TOKEN, ReadCounts, SourceCounts, Tokenized
from bertforge.preprocessing.corpus.rejects import READING
from bertforge.preprocessing.corpus.sources import Corpus
from bertforge.preprocessing.filters.applying import LINES_REMOVED, OTHER_REASONS, StepCounts, one_line

DUPLICATES, HELD_OUT = "duplicates", "held out"
DUPLICATE_KINDS = {splits.DUPLICATE: "exact", splits.NEAR_DUPLICATE: "near"}
_NEARLY_ALL = 0.9
_UNITS = ("documents", "characters", "tokens")


class Row(NamedTuple):
    """A total, or what a step took. Text is measured in characters until it is tokenized."""

    step: str
    reason: str = ""
    documents: int | None = None
    characters: int | None = None
    tokens: int | None = None
    is_total: bool = False

    @property
    def label(self) -> str:
        return one_line(self.step) + (f": {self.reason}" if self.reason else "")


Funnel = list[Row]


def _step_rows(step: str, counts: StepCounts) -> Iterator[Row]:
    for reason in sorted(counts.documents, key=lambda one: (one == OTHER_REASONS, -counts.documents[one], one)):
        yield Row(step, reason, counts.documents[reason], counts.characters[reason])
    if counts.trimmed:
        yield Row(step, LINES_REMOVED if counts.trimmed > 0 else "text added", characters=counts.trimmed)
    elif not counts.documents:
        yield Row(step, documents=0, characters=0)


def _of_sources(counts: ReadCounts, source: int | None) -> SourceCounts:
    total = SourceCounts()
    for index, own in counts.sources.items():
        if source in (None, index):
            total.add(own)
    return total


def reading_funnel(read_counts: ReadCounts, source: int | None = None) -> Funnel:
    """As far as the end of the filters. With no `source`, of them all."""
    counts = _of_sources(read_counts, source)
    rows = [Row("read", "", counts.documents + counts.unusable.total(), counts.characters, is_total=True)]
    rows += [Row(READING, reason, count) for reason, count in sorted(counts.unusable.items())]
    if taken := counts.characters - counts.document_characters:
        rows.append(Row(READING, "markup and other text left out" if taken > 0 else "text added", characters=taken))
    for step, own in counts.filtered.steps.items():
        rows += _step_rows(step, own)
    return [*rows, Row("kept", "", counts.filtered.documents, counts.filtered.characters, is_total=True)]


def token_funnel(parts: Sequence[Tokenized], table: splits.DocumentTable, source: int | None = None) -> Funnel:
    """From the end of the filters on."""
    own = [part for part in parts if source in (None, part.source)]
    lengths = [block.lengths for part in own for block in part.blocks]

    def row(step: str, reason: str, split: int) -> Row:
        return Row(step, reason, table.count(split, source), tokens=table.tokens(split, source))

    rows = [
        Row("no tokens", documents=sum(part.read_counts.dropped[NO_TOKEN] for part in own)),
        Row(
            "tokenized", documents=sum(map(len, lengths)), tokens=sum(int(one.sum()) for one in lengths), is_total=True
        ),
        *(row(DUPLICATES, kind, split) for split, kind in DUPLICATE_KINDS.items()),
        row(HELD_OUT, "", splits.VALIDATION),
        row("trained on", "", splits.TRAIN)._replace(is_total=True),
    ]
    return [one for one in rows if one.documents or one.is_total]


def table_lines(title: str, funnel: Funnel) -> list[str]:
    """The last column is each row's share of the documents that were read."""
    units = [unit for unit in _UNITS if any(getattr(row, unit) is not None for row in funnel)]
    cells = [[title, *units, "share"]]
    for row in funnel:
        sign, indent = (1, "") if row.is_total else (-1, "  ")
        figures = ["" if (figure := getattr(row, unit)) is None else f"{sign * figure:,}" for unit in units]
        share = "" if row.documents is None else f"{row.documents / (funnel[0].documents or 1):.1%}"
        cells.append([indent + row.label, *figures, share])
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([label.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for label, *rest in cells]


def funnel_lines(whole: Funnel, by_source: dict[str, Funnel], counts: ReadCounts) -> list[str]:
    lines = table_lines("funnel", whole)
    for name, funnel in by_source.items() if len(by_source) > 1 else ():
        lines += table_lines(f"funnel of {name}", funnel)
    for step, own in _of_sources(counts, None).filtered.steps.items():
        lines += [f"{one_line(step)}: {count:,} {note}" for note, count in sorted(own.notes.items())]
    return lines


def funnel_entries(funnel: Funnel) -> list[dict[str, Any]]:
    """For the manifest."""
    return [
        {"left" if row.is_total else "step": row.step}
        | ({"reason": row.reason} if row.reason else {})
        | {unit: getattr(row, unit) for unit in _UNITS if getattr(row, unit) is not None}
        for row in funnel
    ]


def _commonest(reasons: Counter[str]) -> str:
    return min(reasons, key=lambda reason: (-reasons[reason], reason), default="")


def _shares_taken(counts: SourceCounts) -> Iterator[tuple[str, float, str, str]]:
    """(filter, the share that it took of what reached it, of what, its commonest reason)"""
    documents, characters = counts.documents, counts.document_characters
    for step, own in counts.filtered.steps.items():
        dropped, lost = own.documents.total(), own.characters.total() + own.trimmed
        if documents and characters and lost / characters > dropped / documents and own.trimmed > lost / 2:
            yield one_line(step), lost / characters, "text", LINES_REMOVED
        elif documents:
            yield one_line(step), dropped / documents, "documents", _commonest(own.documents)
        documents, characters = documents - dropped, characters - lost


def funnel_warnings(corpus: Corpus, counts: ReadCounts, table: splits.DocumentTable | None = None) -> list[str]:
    """Of the steps that take nearly everything from a source."""
    warnings = []
    for source, own in counts.sources.items():
        shares = list(_shares_taken(own))
        if unusable := own.unusable.total():
            shares.append((READING, unusable / (unusable + own.documents), "records", _commonest(own.unusable)))
        if table is not None and (near := table.count(splits.NEAR_DUPLICATE, source)):
            reached = near + table.count(splits.TRAIN, source) + table.count(splits.VALIDATION, source)
            shares.append(("dedup=near", near / reached, "documents", "near duplicates"))
        warnings += [
            f"{corpus.source_names[source]}: {step} takes {share:.1%} of the {unit} that it is given, most often for "
            f'"{reason}". Check that its keys suit this corpus'
            for step, share, unit, reason in shares
            if share >= _NEARLY_ALL
        ]
    return warnings


def check_filters_left_text(corpus: Corpus, counts: ReadCounts) -> None:
    """Stops the job if the filters have dropped the whole corpus, or the whole of a source that has a weight."""
    for source in (None, *(counts.sources if corpus.weights else ())):
        own = _of_sources(counts, source)
        if own.documents and not own.filtered.documents:
            taken = {step: one.documents.total() for step, one in own.filtered.steps.items()}
            step = max(taken, key=taken.__getitem__)
            name = corpus.described if source is None else f"sources.{corpus.source_names[source]}"
            raise UserError(
                f"the filters leave nothing of {name}: {one_line(step)} drops {taken[step]:,} of its "
                f"{own.documents:,} documents. Change that step's keys, or leave it out.\n"
                + "\n".join(table_lines("funnel", reading_funnel(counts, source)))
            )
