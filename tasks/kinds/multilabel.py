"""Any number of labels for a text or a pair. Each has a probability of its own, and is given if that is over a half."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertforge.files.errors import UserError
from bertforge.files.tables.records import MISSING, find_name, listed, value_of
from bertforge.kernels.cross_entropy.torch_op import IGNORED
from bertforge.model.config import Head
from bertforge.tasks.data import cells, columns
from bertforge.tasks.data.examples import Dataset, Example, Scores
from bertforge.tasks.data.labels import is_spelt_as_missing
from bertforge.tasks.data.rows import Rows
from bertforge.tasks.data.sample import Sample
from bertforge.tasks.kinds import classes, metrics
from bertforge.tasks.kinds.sentences import SentenceTask

_YES, _NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
_BITS = {"0", "1", "True", "False"}
_LIST_NAMES = (*columns.LABELS, "tags", "categories", "topics", "classes", "codes", "genres")
_UNLABELLED = ""


class _Joined(NamedTuple):
    """A cell's text, until the whole column shows what parts its labels."""

    text: str


def _is_flag(value: Any) -> bool:
    return cells.plain_label(value).casefold() in _YES | _NO


def _flagged(flags: dict[str, Any]) -> tuple[str, ...]:
    if wrong := [name for name, value in flags.items() if not _is_flag(value)]:
        raise ValueError(f'"{wrong[0]}" is "{str(flags[wrong[0]])[:40]}", and not 0 or 1. Mend the row.')
    return tuple(str(name) for name, value in flags.items() if cells.plain_label(value).casefold() in _YES)


class MultilabelTask(SentenceTask):
    _named: tuple[str, ...] = ()  # the labels that the file's layout gives, whether or not a row has them
    _mark: str | None = None  # between the labels of a cell

    def _is_missing(self, value: Any) -> bool:
        """An empty cell is not: it says that no label applies."""
        label, told = cells.plain_label(value), self._settings.missing_labels
        if value is None or value is MISSING:
            return True
        return bool(label) and (label == "-1" or is_spelt_as_missing(label) if told == ["auto"] else label in told)

    def _holds_flags(self, sample: Sample, name: str) -> bool:
        """A few other values do not count against it, so that they get an error."""
        values = [value for value in sample.values(name) if not self._is_missing(value)]
        return sum(map(_is_flag, values)) > 0.8 * len(values) if values else sample.distinct(name) > 1

    def _find_label(self, sample: Sample, told: str | None, taken: list[str | None]) -> str:
        if not told:
            others = [name for name in sample.names if name not in taken]
            flags = [name for name in others if self._holds_flags(sample, name)]
            named = [name for name in others if name not in flags and find_name(_LIST_NAMES, name)]
            lists = [
                name for name in others if any(isinstance(cells.unpacked(x), list | dict) for x in sample.values(name))
            ]
            if len(flags) > 1 and not named:
                return "+".join(flags)
            if len(found := [name for name in lists if name in named] or lists + named or others) == 1:
                return found[0]
        return columns.find_label(sample, told, taken, usual=_LIST_NAMES)

    def _label_cell(self, fields: dict[str, Any], name: str) -> Any:
        value = cells.unpacked(value_of(fields, name))
        if value is MISSING and "+" in name:
            value = {part: cells.cell(fields, part) for part in name.split("+")}
        if isinstance(value, dict):
            self._named = self._named or tuple(map(str, value))
            return _UNLABELLED if any(map(self._is_missing, value.values())) else _flagged(value)
        if isinstance(value, list):
            if any(isinstance(one, list | dict) for one in value):
                raise ValueError(f'"{name}" holds more than labels. Mend the row, or set label_column={name}.FIELD.')
            return tuple(filter(None, map(cells.plain_label, value)))
        return _UNLABELLED if self._is_missing(value) else _Joined(cells.plain_label(value).strip("[]"))

    def _split_cells(self, data: Dataset) -> None:
        """By one mark for the whole column, as a label may have a comma in it where semicolons part them."""
        joined = [example.target.text for example in data.examples if isinstance(example.target, _Joined)]
        marks = [*";|\n,", *[" "] * all(re.fullmatch(r"[\d ]*", cell) for cell in joined)]
        self._mark = self._mark or next((mark for mark in marks if any(mark in cell for cell in joined)), None)

        def parts(example: Example) -> tuple[str, ...]:
            if not isinstance(example.target, _Joined):
                return example.target
            return tuple(filter(None, map(cells.plain_label, example.target.text.split(self._mark or ";"))))

        data.convert_targets(parts, False)

    def _finish_labels(self, data: Dataset, sample: Sample) -> None:
        data.drop_unlabelled({_UNLABELLED})
        self._split_cells(data)
        names, skip_bad = tuple(self._settings.label_names), self._settings.skip_bad
        # Lists of the indexes 0 and 1 would not nearly all be equally long.
        widths = Counter(len(example.target) if _BITS.issuperset(example.target) else 0 for example in data.examples)
        ((width, count),) = widths.most_common(1)
        if width > 1 and count > 0.9 * len(data):
            self._named = names or self._named or self._classes or tuple(map(str, range(width)))
            data.convert_targets(self._from_multi_hot, skip_bad)
        elif names := names or tuple(sample.table.class_names.get(data.label_column or "", ())):
            self._named = names
            data.convert_targets(lambda one: tuple(cells.named_label(label, names) for label in one.target), skip_bad)

    def _from_multi_hot(self, example: Example) -> tuple[str, ...]:
        if len(example.target) != len(self._named):
            raise ValueError(
                f"{len(example.target)} 0s and 1s, but {len(self._named)} labels. Mend it, or label_names."
            )
        return _flagged(dict(zip(self._named, example.target, strict=True)))

    def new_head(self, train: Dataset) -> Head:
        found = classes.class_names(
            [*self._named, *(label for one in train.examples for label in one.target)], train.name
        )
        if len(found) < 2:
            raise UserError(f"{train.name}: its only label is {listed(found)}. Set label_column, or use task=classify.")
        labels = self._named if len(self._named) == len(found) else found
        return Head("sequence", labels, "multilabel", text_columns=train.text_columns, label_column=train.label_column)

    def _targets(self, data: Dataset, head: Head) -> np.ndarray:
        """Each example's labels by their indexes, filled up with IGNORED."""
        indexes = classes.label_indexes(head.labels)
        targets = np.full((len(data), max(1, *(len(example.target) for example in data.examples))), IGNORED, np.int64)
        for row, example in zip(targets, data.examples, strict=True):
            if unknown := [label for label in example.target if label.casefold() not in indexes]:
                raise classes.unknown_label(data, example, unknown[0], head)
            own = sorted({indexes[label.casefold()] for label in example.target})
            row[: len(own)] = own
        return targets

    def decode(self, data: Dataset, rows: Rows, logits: np.ndarray, head: Head) -> list[Any]:
        from scipy.special import expit

        return self._mean_over_windows(rows, expit(logits.astype(np.float64)))

    def trivial(self, data: Dataset, head: Head) -> list[Any]:
        """As many of the commonest labels as give the best micro F1."""
        targets = self._targets(data, head)
        counts = np.bincount(targets[targets >= 0], minlength=len(head.labels))
        order = np.argsort(-counts, kind="stable")
        f1 = counts[order].cumsum() / (counts.sum() + len(data) * np.arange(1, len(order) + 1))
        return [np.isin(np.arange(len(order)), order[: f1.argmax() + 1]).astype(np.float64)] * len(data)

    def score(self, data: Dataset, predictions: Iterable[Any], head: Head) -> Scores:
        gold: Sequence[np.ndarray] = [row[row >= 0] for row in self._targets(data, head)]
        return metrics.multilabel_scores(gold, (np.flatnonzero(one > 0.5) for one in predictions), head.labels)

    def written(self, example: Example, prediction: Any, head: Head) -> list[dict[str, Any]]:
        chances = {f"p_{label}": round(float(chance), 6) for label, chance in zip(head.labels, prediction, strict=True)}
        given = [head.labels[index] for index in np.flatnonzero(prediction > 0.5)]
        return [self._text_cells(example) | {"labels": given} | chances]
