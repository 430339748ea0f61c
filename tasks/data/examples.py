"""A task's examples, with an account of the rows that gave none, and what every task does with them."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bertforge.files.errors import UserError
from bertforge.files.tables.records import Record, listed, table_name
from bertforge.model.config import Head
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.tasks.data.rows import Rows
from bertforge.tasks.data.sample import Sample

log = logging.getLogger(__name__)

MOST_EXAMPLES = 20_000_000  # they are held in memory
_FAULTS_SHOWN = 5
_LOGITS_AT_A_TIME = 1 << 22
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
    skipped: list[int] = field(default_factory=list)  # for each broken row, how many examples came before it
    left_out: Counter[str] = field(default_factory=Counter)  # all else that is no example, by reason
    read_as: str = ""  # its format and encoding
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by what they are used for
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

    def fault(self, number: int, problem: object, skip_bad: bool) -> None:
        if not skip_bad:
            raise self.error(number, f"{problem} To leave bad rows out, set skip_bad=true.") from None
        self.skipped.append(len(self))
        if len(self.skipped) <= _FAULTS_SHOWN:
            log.warning("skipped: %s", self.error(number, str(problem)))

    def require_examples(self) -> "Dataset":
        if not self.examples:
            raise UserError(f"{self.name} has no usable rows. Name a file that holds examples.")
        return self

    def drop_unlabelled(self, missing: Collection[Any]) -> None:
        counts = Counter(example.target for example in self.examples if example.target in missing)
        if counts.total() == len(self):
            raise UserError(
                f"{self.name} has no labels, only {listed(map(str, counts))}, so it cannot be trained on or "
                "scored. Use `bertforge predict` for it; or, if that is a label, set missing_labels=[]."
            )
        self.examples = [example for example in self.examples if example.target not in missing]
        for label, count in counts.items():
            self.left_out[f"rows with no label{f' ({listed([label])})' if label else ''}"] += count

    def convert_targets(self, convert: Callable[[Example], Any], skip_bad: bool) -> None:
        """For what can be read only once the whole column is known. `convert` may raise a ValueError."""
        examples, self.examples = self.examples, []
        for example in examples:
            try:
                self.add(Example(example.number, example.texts, convert(example), example.group, example.details))
            except ValueError as error:
                self.fault(example.number, error, skip_bad)
        self.require_examples()

    def part(self, chosen: Iterable[int]) -> "Dataset":
        return replace(self, examples=[self.examples[index] for index in chosen], skipped=[], left_out=Counter())


class Task(Protocol):
    """A prediction is whatever `decode` and `trivial` give, and `score` and `written` take.

    What a task has to guess about its first labelled file, it applies to the later ones too.
    """

    name: str
    usual_length: int | None  # None is the model's longest

    def read(self, path: Path, labelled: bool, part: str | None = None) -> Dataset:
        """`part` names one of a JSON document's lists."""

    def new_head(self, train: Dataset) -> Head: ...

    def encode(self, data: Dataset, head: Head, tokenizer: Tokenizer) -> Rows: ...

    def decode(self, data: Dataset, rows: Rows, logits: np.ndarray, head: Head) -> list[Any]: ...

    def trivial(self, data: Dataset, head: Head) -> list[Any]:
        """The best predictions that ignore the text."""

    def score(self, data: Dataset, predictions: Iterable[Any], head: Head) -> Scores:
        """From 0 to 100. The first is the main one. The predictions can be gone through only once."""

    def written(self, example: Example, prediction: Any, head: Head) -> list[dict[str, Any]]: ...


def new_dataset(sample: Sample, **columns: Iterable[str | None]) -> Dataset:
    table = sample.table
    used = {role: tuple(filter(None, names)) for role, names in columns.items()}
    read = {part for names in used.values() for name in names for part in (name, *name.split("+"), name.split(".")[0])}
    used["not read"] = tuple(name for name in sample.names if name not in read)
    read_as = f"{table.format}, {table.file.encoding}" if table.file else table.format
    name = table_name(table.path, table.part)
    return Dataset(name, [], table.unit, left_out=table.left_out, read_as=read_as, columns=used)


def collect(
    data: Dataset, records: Iterable[Record], to_example: Callable[[Record], Example], skip_bad: bool
) -> Dataset:
    """One example for each record, so that a bad one costs no other. `to_example` may raise a ValueError."""
    for record in records:
        try:
            data.add(to_example(record.sound()))
        except ValueError as error:
            data.fault(record.number, error, skip_bad)
    return data.require_examples()


def predictions_of(
    task: Task, data: Dataset, rows: Rows, head: Head, tokenizer: Tokenizer, run: Callable[[Rows], np.ndarray]
) -> Iterator[Any]:
    """`run` gives the logits. With thousands of classes, only those of some examples are held at a time."""
    logits = head.outputs * (len(rows.ids) if rows.by_token else len(rows)) if head.labels else 0
    size = max(len(data) * _LOGITS_AT_A_TIME // max(logits, _LOGITS_AT_A_TIME), 1)
    for start in range(0, len(data), size):
        part = data.part(range(start, min(start + size, len(data))))
        own = rows if size == len(data) else task.encode(part, head, tokenizer)
        yield from task.decode(part, own, run(own), head)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(-1, keepdims=True)
