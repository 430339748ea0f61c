"""One class for a text or a pair: `classify`, and all of GLUE but STS-B."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bertforge.files.errors import UserError
from bertforge.files.tables.records import listed
from bertforge.model.config import Head
from bertforge.tasks.data import cells
from bertforge.tasks.data.examples import Dataset, Example, Scores, softmax
from bertforge.tasks.data.rows import Rows
from bertforge.tasks.data.sample import Sample
from bertforge.tasks.kinds import metrics
from bertforge.tasks.kinds.sentences import SentenceTask

log = logging.getLogger(__name__)

MOST_CLASSES = 10_000


def class_names(labels: Iterable[str], place: str) -> tuple[str, ...]:
    """In order. Of those that differ in letter case alone, the commonest spelling."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        spellings.setdefault(label.casefold(), label)
    if len(spellings) > MOST_CLASSES:
        raise UserError(
            f"{place}: {len(spellings):,} distinct labels, over the limit of {MOST_CLASSES:,}. Merge or drop the rare "
            "ones, set label_column to another column, or use task=regress for numbers."
        )
    is_numeric = all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in spellings)
    return tuple(sorted(spellings.values(), key=float if is_numeric else str.casefold))


def label_indexes(labels: Sequence[str]) -> dict[str, int]:
    """By the label in lower case. Another trainer's LABEL_0 may be written as 0."""
    indexes = {label.casefold(): index for index, label in enumerate(labels)}
    is_unnamed = all(label == f"LABEL_{index}" for index, label in enumerate(labels))
    return indexes | {str(index): index for index in range(len(labels)) if is_unnamed}


def unknown_label(data: Dataset, example: Example, label: str, head: Head) -> UserError:
    cause = f'the label "{label[:40]}" is not known (the model has {listed(head.labels)})'
    numbered = " If it is the number of a class, set label_names." if label.isdecimal() else ""
    return data.error(example.number, f"{cause}. Mend it, or add such examples to the training file.{numbered}")


def _are_combinations(labels: Sequence[str]) -> bool:
    """As a;b beside a, or as [0, 1]."""
    known = set(labels)
    parts = [[part.strip() for part in re.split(r"[;|,]", label)] for label in labels]
    shared = Counter(part for own in parts for part in set(own))
    combined = [own for own in parts if len(own) > 1 and not all(map(str.isdecimal, own))]
    is_list = any(isinstance(cells.unpacked(label), list) or re.fullmatch(r"[01]( [01])+", label) for label in labels)
    return is_list or any(
        any(part in known for part in own) or min(map(shared.__getitem__, own)) > 1 for own in combined
    )


class ClassTask(SentenceTask):
    def _label_cell(self, fields: dict[str, Any], name: str) -> Any:
        return cells.label_cell(fields, name)

    def _finish_labels(self, data: Dataset, sample: Sample) -> None:
        known = self._glue.labels if self._glue else self._classes
        self._drop_unlabelled(data, set(map(str.casefold, known)) if known else None)
        if names := self._settings.label_names:
            data.convert_targets(lambda example: cells.named_label(example.target, names), self._settings.skip_bad)
        if self._glue and self._classes[:1] == ("LABEL_0",):
            log.warning("init does not name its labels, so they are taken to be %s", listed(self._glue.labels))
        self._classes = self._classes or tuple({example.target for example in data.examples})

    def new_head(self, train: Dataset) -> Head:
        labels = self._glue.labels if self._glue else self._found_labels(train)
        return Head("sequence", labels, text_columns=train.text_columns, label_column=train.label_column)

    @staticmethod
    def _found_labels(train: Dataset) -> tuple[str, ...]:
        targets = [example.target for example in train.examples]
        labels, counts = class_names(targets, train.name), Counter(map(str.casefold, targets))
        if _are_combinations(labels):
            log.warning(
                "%s: labels such as %s look like several in one cell, and each combination is trained as a class of "
                "its own. Use task=multilabel",
                *(train.name, listed([max(labels, key=len)])),
            )
        if not 2 <= len(labels) <= max(0.9 * len(targets), 20):
            raise UserError(
                f"{train.name}: {len(labels):,} distinct labels in {len(targets):,} rows ({listed(labels)}). "
                "Set label_column to a column of two classes or more, or use task=regress for numbers."
            )
        if lone := [label for label in labels if counts[label.casefold()] == 1]:
            log.warning("%s: only one example has the label %s. If it is mistyped, mend it", train.name, listed(lone))
        return labels

    def _label_indexes(self, head: Head) -> dict[str, int]:
        """A GLUE file gives a label's name or its number, and another trainer may have put them in another order."""
        indexes = label_indexes(head.labels)
        if not self._glue:
            return indexes
        for number, name in enumerate(self._glue.labels):
            if (index := indexes.get(name, indexes.get(str(number)))) is not None:
                indexes |= {name: index, str(number): index}
        if len(head.labels) != len(self._glue.labels) or not set(self._glue.labels) <= set(indexes):
            raise UserError(
                f"init has the labels {listed(head.labels)}, not those of task={self.name}. Fine-tune it on the task."
            )
        return indexes

    def _targets(self, data: Dataset, head: Head) -> np.ndarray:
        indexes = self._label_indexes(head)
        for example in data.examples:
            if example.target.casefold() not in indexes:
                raise unknown_label(data, example, example.target, head)
        return np.array([indexes[example.target.casefold()] for example in data.examples])

    def decode(self, data: Dataset, rows: Rows, logits: np.ndarray, head: Head) -> list[Any]:
        """Each example's probabilities, by class."""
        return self._mean_over_windows(rows, softmax(logits))

    def trivial(self, data: Dataset, head: Head) -> list[Any]:
        is_commonest = np.arange(len(head.labels)) == np.bincount(self._targets(data, head)).argmax()
        return [is_commonest.astype(np.float64)] * len(data)

    def score(self, data: Dataset, predictions: Iterable[Any], head: Head) -> Scores:
        gold = self._targets(data, head)
        predicted, second = map(np.array, zip(*((one.argmax(), one[1]) for one in predictions), strict=True))
        positive = self._label_indexes(head)["1"] if self._glue else None
        scores = metrics.class_scores(gold, predicted, second, head.labels, positive)
        scores = {name: scores[name] for name in self._glue.metrics} if self._glue else scores
        return scores | {"constant_prediction": bool(np.ptp(predicted) == 0 < np.ptp(gold))}

    def written(self, example: Example, prediction: Any, head: Head) -> list[dict[str, Any]]:
        chances = {f"p_{label}": round(float(chance), 6) for label, chance in zip(head.labels, prediction, strict=True)}
        best = {"label": head.labels[prediction.argmax()], "probability": max(chances.values())}
        return [self._text_cells(example) | best | chances]
