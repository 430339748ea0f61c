"""A task's examples, and what every task does with them."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bertforge.files.errors import UserError
from bertforge.files.tables.records import Record, Table
from bertforge.model.config import Head
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.tasks.data.rows import Rows

log = logging.getLogger(__name__)

MOST_EXAMPLES = 20_000_000  # they are held in memory
_SAMPLE_RECORDS = 200
Scores = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Example:
    number: int  # its line, or its row in a binary file
    texts: tuple[str, ...]  # a text or a pair; a sentence's words; a question and its context; a prompt and its endings
    target: Any = None
    group: str | None = None  # examples of one group stay on one side of a split
    details: Any = None


@dataclass
class Dataset:
    name: str
    examples: list[Example]
    unit: str = "line"
    skipped: list[int] = field(default_factory=list)  # the numbers of broken rows
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def error(self, number: int, message: str) -> UserError:
        return UserError(f"{self.name}, {self.unit} {number}: {message}")

    def add(self, example: Example) -> None:
        if len(self.examples) == MOST_EXAMPLES:
            raise self.error(example.number, f"over the limit of {MOST_EXAMPLES:,} examples. Split the file.")
        self.examples.append(example)

    def part(self, chosen: Iterable[int]) -> "Dataset":
        return replace(self, examples=[self.examples[index] for index in chosen], skipped=[])


class Task(Protocol):
    """A prediction is whatever `decode` and `trivial` give, and `score` and `written` take."""

    name: str
    usual_length: int | None  # None is the model's longest

    def read(self, path: Path, labelled: bool) -> Dataset: ...

    def new_head(self, train: Dataset) -> Head: ...

    def encode(self, data: Dataset, head: Head, tokenizer: Tokenizer) -> Rows: ...

    def decode(self, data: Dataset, rows: Rows, logits: np.ndarray, head: Head) -> list[Any]: ...

    def trivial(self, data: Dataset, head: Head) -> list[Any]:
        """The best predictions that ignore the text."""

    def score(self, data: Dataset, predictions: Sequence[Any], head: Head) -> Scores:
        """From 0 to 100. The first is the main one."""

    def written(self, example: Example, prediction: Any, head: Head) -> list[dict[str, Any]]: ...


def sample_of(table: Table) -> tuple[list[dict[str, Any]], Iterable[Record]]:
    """(the first sound records' fields, all the records)"""
    first = list(itertools.islice(table.records, _SAMPLE_RECORDS))
    if not first:
        raise UserError(f"{table.path} has no rows. Name a file that holds examples.")
    if not (sample := [record.fields for record in first if not record.problem]):
        raise UserError(f"{table.place(first[0].number)}: {first[0].problem}")
    return sample, itertools.chain(first, table.records)


def collect(table: Table, records: Iterable[Record], to_examples: Any, skip_bad: bool) -> Dataset:
    """`to_examples(record)` gives a record's examples, or raises a ValueError that says what is wrong with it."""
    data = Dataset(str(table.path), [], "line" if table.encoding else "row")
    for record in records:
        try:
            for example in to_examples(record.sound()):
                data.add(example)
        except ValueError as error:
            if not skip_bad:
                raise data.error(record.number, f"{error} To leave bad rows out, set skip_bad=true.") from None
            data.skipped.append(record.number)
            if len(data.skipped) <= 5:
                log.warning("skipped: %s", data.error(record.number, str(error)))
    if not data.examples:
        raise UserError(f"{table.path} has no usable rows. Name a file that holds examples.")
    return data


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(-1, keepdims=True)
