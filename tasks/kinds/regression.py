"""A number for a text or a pair: `regress`, and GLUE's STS-B."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from bertforge.model.config import Head
from bertforge.tasks.data import cells, labels
from bertforge.tasks.data.examples import Dataset, Example, Scores
from bertforge.tasks.data.rows import Rows
from bertforge.tasks.data.sample import Sample
from bertforge.tasks.kinds import metrics
from bertforge.tasks.kinds.sentences import SentenceTask

log = logging.getLogger(__name__)


class NumberTask(SentenceTask):
    _decimal: str | None = None  # of the training file

    def _label_cell(self, fields: dict[str, Any], name: str) -> Any:
        label = cells.label_cell(fields, name)
        is_native = isinstance(value := fields.get(name), float) and math.isfinite(value) and not value.is_integer()
        return f"{value:.17e}" if is_native else label  # which cannot be taken for thousands

    def _finish_labels(self, data: Dataset, sample: Sample) -> None:
        last, settings = data.examples[-1], self._settings
        if re.fullmatch(r"(?i)\W*(grand )?(total|sum|average|mean)\W*", last.texts[0]):
            raise data.error(last.number, "the last row is a spreadsheet's total, not an example. Remove it.")
        counts = Counter(example.target for example in data.examples)
        # On a scale that goes no higher than 1, such as a correlation, -1 is its other end.
        is_scale_end = all(
            re.match(r"-|[+]?(0|1$|1[.,]0|\d\.\d+e-)", label) or labels.is_spelt_as_missing(label) for label in counts
        )
        is_real = "-1" in self._classes or (not self._classes and is_scale_end and len(counts) > 1 and not self._glue)
        self._drop_unlabelled(data, {"-1"} if is_real else None)
        written = {example.target for example in data.examples}
        self._classes = self._classes or tuple(written)
        if settings.decimal == "auto":
            self._decimal = labels.decimal_mark(written, sample.table.separator, self._decimal, data.name)
        read = labels.number_reader(self._decimal or "point" if settings.decimal == "auto" else settings.decimal)
        data.convert_targets(lambda example: read(example.target), settings.skip_bad)
        data.read_as += ", decimal comma" * ("comma" in (self._decimal, settings.decimal))

    def new_head(self, train: Dataset) -> Head:
        if not 0.05 < (spread := np.std([example.target for example in train.examples])) < 20:
            log.warning("the labels' spread is %.3g, and a model learns best at about 1. Rescale them", spread)
        return Head("sequence", text_columns=train.text_columns, label_column=train.label_column)

    def _targets(self, data: Dataset, head: Head) -> np.ndarray:
        return np.array([example.target for example in data.examples], np.float64)

    def decode(self, data: Dataset, rows: Rows, logits: np.ndarray, head: Head) -> list[Any]:
        return self._mean_over_windows(rows, logits.astype(np.float64))

    def trivial(self, data: Dataset, head: Head) -> list[Any]:
        return [self._targets(data, head).mean(keepdims=True)] * len(data)

    def score(self, data: Dataset, predictions: Iterable[Any], head: Head) -> Scores:
        gold, predicted = self._targets(data, head), np.concatenate(list(predictions))
        scores = metrics.number_scores(gold, predicted)
        scores = {name: scores[name] for name in self._glue.metrics} if self._glue else scores
        return scores | {"constant_prediction": bool(predicted.std() <= 1e-3 * gold.std())}

    def written(self, example: Example, prediction: Any, head: Head) -> list[dict[str, Any]]:
        return [self._text_cells(example) | {"score": round(float(prediction[0]), 6)}]
