"""A class or a number for a text or a pair: GLUE, `classify` and `regress`."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertforge.files.errors import UserError
from bertforge.files.tables.formats import is_table, open_table
from bertforge.files.tables.records import Record, listed
from bertforge.files.text import TextFile
from bertforge.model.config import Head
from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.rows.pairs import Segments
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.tasks.data import columns
from bertforge.tasks.data.examples import Dataset, Example, Scores, collect, sample_of, softmax
from bertforge.tasks.data.rows import Rows, Windows, truncated_rows
from bertforge.tasks.kinds import metrics
from bertforge.tasks.kinds.glue import GLUE
from bertforge.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

MOST_CLASSES = 10_000


class SentenceTask:
    usual_length: int | None = 128

    def __init__(self, name: str, settings: TaskSettings, group_column: str | None, tuned: Head) -> None:
        """A model that was `tuned` on certain columns reads those again, where a file has them."""
        self._tuned = tuned
        self.name, self._settings, self._group_column, self._glue = name, settings, group_column, GLUE.get(name)
        self._is_regression = name in ("stsb", "regress")

    def _columns(
        self, sample: columns.Sample, path: Path, labelled: bool
    ) -> tuple[tuple[str, ...], str | None, str | None]:
        """(texts, label, group)"""
        settings, glue, label = self._settings, self._glue, None
        group = self._group_column and columns.told_column("group", self._group_column, sample, path)
        if glue and glue.bare_columns and not settings.text_column and {*glue.bare_columns} <= {*sample[0]}:
            return glue.bare_columns[:-1], glue.bare_columns[-1] if labelled else None, group
        texts, names = self._tuned.text_columns, {*columns.names_in(sample)}
        if settings.text_column or not texts or not names >= {*texts} or texts[0].isdecimal():
            texts = columns.find_texts(sample, path, settings.text_column, settings.pair_column)
        if glue and len(texts) != 1 + glue.is_paired:
            wanted = "a pair of texts" if glue.is_paired else "one text"
            raise UserError(f"{path}: task={self.name} takes {wanted}, not {listed(texts)}. Is this the task's file?")
        if labelled:
            told = settings.label_column or (self._tuned.label_column if texts == self._tuned.text_columns else None)
            told = told if settings.label_column or told in names else None
            label = columns.find_label(sample, path, told, (*texts, group), self._is_regression)
        if not glue:
            log.info("%s: text from %s%s", path, listed(texts), f", label from {listed([label])}" if label else "")
        return texts, label, group

    def read(self, path: Path, labelled: bool) -> Dataset:
        settings = self._settings
        if not (labelled or settings.text_column or is_table(path, settings.encoding)):
            lines = list(TextFile.open(path, settings.encoding).lines())
            if lines and "\t" not in lines[0][1].strip():  # one text a line
                return Dataset(str(path), [Example(number, (line,)) for number, line in lines])
        told = filter(None, (settings.text_column, settings.label_column, *self._tuned.text_columns))
        table = open_table(path, settings.encoding, (*columns.EXPECTED, *told), literal_quotes=bool(self._glue))
        sample, records = sample_of(table)
        texts, label, group = self._columns(sample, path, labelled)
        read_label = columns.number_cell if self._is_regression else columns.label_cell

        def to_examples(record: Record) -> Iterator[Example]:
            fields = record.fields
            own_texts = tuple(columns.text_cell(fields, name) for name in texts)
            if label and not self._glue and not "".join(own_texts).strip():
                raise ValueError(f"{listed(texts)} is empty. Give the row a text.")
            target = read_label(fields, label) if label else None
            if target != "-" or self.name != "mnli":  # there, a dash means that the annotators did not agree
                yield Example(record.number, own_texts, target, columns.label_cell(fields, group) if group else None)

        # QQP as published has a few broken rows.
        data = collect(table, records, to_examples, settings.skip_bad or self.name == "qqp")
        if not settings.skip_bad and len(data.skipped) > len(data) / 1000:
            collect(table, open_table(path, settings.encoding, columns.EXPECTED, True).records, to_examples, False)
        last = data.examples[-1]
        is_total = re.fullmatch(r"(?i)\W*(grand )?(total|sum|average|mean)\W*", last.texts[0])
        if label and self._is_regression and is_total:
            raise data.error(last.number, "the last row is a spreadsheet's total, not an example. Remove it.")
        data.text_columns, data.label_column = texts, label
        return data

    def new_head(self, train: Dataset) -> Head:
        return Head("sequence", self._labels(train), text_columns=train.text_columns, label_column=train.label_column)

    def _labels(self, train: Dataset) -> tuple[str, ...]:
        targets = [example.target for example in train.examples]
        if self._is_regression:
            if not 0.05 < np.std(targets) < 20:
                log.warning(
                    "the labels' spread is %.3g, and a model learns best at about 1. Rescale them", np.std(targets)
                )
            return ()
        if self._glue:
            return self._glue.labels
        spellings: dict[str, str] = {}  # the commonest of those that differ in letter case alone
        for label, _ in Counter(targets).most_common():
            spellings.setdefault(label.casefold(), label)
        if not 2 <= len(spellings) <= min(MOST_CLASSES, max(0.9 * len(targets), 20)):
            raise UserError(
                f"{train.name}: {len(spellings):,} distinct labels in {len(targets):,} rows "
                f"({listed(spellings.values())}). Set label_column to a column of two classes or more, "
                "or use task=regress for numbers."
            )
        counts = Counter(label.casefold() for label in targets)
        if lone := [label for folded, label in spellings.items() if counts[folded] == 1]:
            log.warning("%s: only one example has the label %s. If it is mistyped, mend it", train.name, listed(lone))
        is_numeric = all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in spellings)
        return tuple(sorted(spellings.values(), key=float if is_numeric else str.casefold))

    def _label_indexes(self, head: Head) -> dict[str, int]:
        """By the label as a file may spell it. Another trainer's model may have LABEL_0, or another order."""
        indexes = {label.casefold(): index for index, label in enumerate(head.labels)}
        is_unnamed = all(label == f"LABEL_{index}" for index, label in enumerate(head.labels))
        if not self._glue:
            numbers = {str(index): index for index in range(len(head.labels))}
            return indexes | numbers if is_unnamed else indexes
        for number, name in enumerate(self._glue.labels):
            if (index := number if is_unnamed else indexes.get(name, indexes.get(str(number)))) is not None:
                indexes |= {name: index, str(number): index}
        if len(head.labels) != len(self._glue.labels) or not set(self._glue.labels) <= set(indexes):
            raise UserError(
                f"init has the labels {listed(head.labels)}, not those of task={self.name}. Fine-tune it on the task."
            )
        return indexes

    def _targets(self, data: Dataset, head: Head) -> np.ndarray:
        if self._is_regression:
            return np.array([example.target for example in data.examples], np.float64)
        indexes = self._label_indexes(head)
        for example in data.examples:
            if example.target.casefold() not in indexes:
                cause = f'the label "{example.target[:40]}" is not known (the model has {listed(head.labels)})'
                raise data.error(example.number, f"{cause}. Mend it, or add such examples to the training file.")
        return np.array([indexes[example.target.casefold()] for example in data.examples])

    def encode(self, data: Dataset, head: Head, tokenizer: Tokenizer) -> Rows:
        texts = [list(column) for column in zip(*(example.texts for example in data.examples), strict=True)]
        if self._glue and head.labels[:1] == ("LABEL_0",):
            log.warning("init does not name its labels, so they are taken to be %s", listed(self._glue.labels))
        if len(head.text_columns) not in (0, len(texts)):
            pairs, single = "pairs of texts. Set text_column and pair_column", "one text. Set text_column"
            wanted = pairs if len(texts) == 1 else single
            raise UserError(f"{data.name}: the model was trained on {wanted}.")
        if not head.windows:
            rows = truncated_rows(texts[0], texts[1] if len(texts) > 1 else None, tokenizer, head.max_len)
        elif len(texts) > 1:
            raise UserError("windows=true covers one long text, and these are pairs. Raise max_len instead.")
        else:
            ids, lengths = tokenizer.encode(texts[0])
            windows: Segments = Windows.over(lengths, head.max_len - 2, self._settings.stride).segments(
                offsets_of(lengths)
            )
            rows = Rows.of(ids, windows, None, tokenizer)
        if data.examples[0].target is not None:
            rows.targets = self._targets(data, head)[rows.owners]
        return rows

    def decode(self, data: Dataset, rows: Rows, logits: np.ndarray, head: Head) -> list[Any]:
        """Each example's number, or its classes' probabilities: the mean over its windows."""
        outputs = logits.astype(np.float64) if self._is_regression else softmax(logits)
        firsts = np.searchsorted(rows.owners, np.arange(len(data)))
        return list(np.add.reduceat(outputs, firsts) / np.bincount(rows.owners)[:, None])

    def trivial(self, data: Dataset, head: Head) -> list[Any]:
        targets = self._targets(data, head)
        if self._is_regression:
            return [np.array([targets.mean()], np.float64)] * len(data)
        is_commonest = np.arange(len(head.labels)) == np.bincount(targets).argmax()
        return [is_commonest.astype(np.float64)] * len(data)

    def score(self, data: Dataset, predictions: Sequence[Any], head: Head) -> Scores:
        gold, outputs = self._targets(data, head), np.stack(predictions)
        if self._is_regression:
            scores = metrics.number_scores(gold, outputs[:, 0])
            is_constant = outputs.std() <= 1e-3 * gold.std()
        else:
            positive = self._label_indexes(head)["1"] if self._glue else None
            scores = metrics.class_scores(gold, outputs, head.labels, positive)
            is_constant = np.ptp(outputs.argmax(1)) == 0 < np.ptp(gold)
        scores = {name: scores[name] for name in self._glue.metrics} if self._glue else scores
        return scores | {"constant_prediction": bool(is_constant)}

    def written(self, example: Example, prediction: Any, head: Head) -> list[dict[str, Any]]:
        row: dict[str, Any] = dict(zip(("text", "pair"), example.texts, strict=False))
        if self._is_regression:
            return [row | {"score": round(float(prediction[0]), 6)}]
        chances = {f"p_{label}": round(float(chance), 6) for label, chance in zip(head.labels, prediction, strict=True)}
        return [row | {"label": head.labels[prediction.argmax()], "probability": max(chances.values())} | chances]
