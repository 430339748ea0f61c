"""Multiple choice, as in SWAG: each ending is paired with the prompt, and the pairs compete."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertforge.files.errors import UserError
from bertforge.files.tables.formats import open_table
from bertforge.files.tables.records import Record, listed, plain_name
from bertforge.model.config import Head
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.tasks.data import columns
from bertforge.tasks.data.examples import Dataset, Example, Scores, collect, sample_of, softmax
from bertforge.tasks.data.rows import Rows, truncated_rows
from bertforge.tasks.settings import TaskSettings

_PROMPTS = ("sent1", "startphrase", "prompt", "question", "context", "ctx", "text")
_LISTS = ("endings", "choices", "options")
_ENDING = re.compile(r"(ending|choice|option)(\d+|[a-h])")


def _index(label: str, count: int) -> int:
    if label.isdecimal() and int(label) < count:
        return int(label)
    if len(label) == 1 and 0 <= ord(label.lower()[0]) - ord("a") < count:
        return ord(label.lower()) - ord("a")
    raise ValueError(f'the label "{label[:40]}" is not known. Give the right ending as 0 to {count - 1}, or a letter.')


class ChoiceTask:
    name = "choice"
    usual_length: int | None = 128

    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings

    def _columns(self, sample: columns.Sample, path: Path) -> tuple[str, list[str], str | None]:
        """(prompt, endings, the label if its place tells it)"""
        names, told = columns.names_in(sample), self._settings.text_column
        named = columns.told_column("text_column", told, sample, path) if told else None
        prompt = named or columns.first_known(sample, _PROMPTS)
        endings = [name for name in names if _ENDING.fullmatch(plain_name(name))]
        endings = sorted(endings, key=lambda name: (len(name), name)) or [columns.first_known(sample, _LISTS) or ""]
        if prompt and all(endings):
            return prompt, endings, None
        if names == list("1234567"):  # CODAH: a category, the prompt, four endings and the label
            return "2", names[2:6], "7"
        raise UserError(
            f"{path}: no prompt and endings among {listed(names)}. "
            "Name the columns sent1, ending0, ending1, ... and label."
        )

    def read(self, path: Path, labelled: bool) -> Dataset:
        table = open_table(path, self._settings.encoding, (*_PROMPTS, *_LISTS, "ending0"))
        sample, records = sample_of(table)
        prompt, endings, label = self._columns(sample, path)
        if labelled and not label:
            told = self._settings.label_column or columns.first_known(sample, ("label", "answer"))
            label = columns.find_label(sample, path, told, (prompt, *endings), numeric=False)
        opening = columns.first_known(sample, ["sent2"]) if plain_name(prompt) == "sent1" else None
        counts: list[int] = []

        def to_examples(record: Record) -> Iterator[Example]:
            fields = record.fields
            own = [columns.text_cell(fields, name) for name in endings]
            own = [str(one) for one in fields[endings[0]]] if isinstance(fields.get(endings[0]), list) else own
            counts[:] = counts or [len(own)]
            if len(own) < 2 or len(own) != counts[0]:
                raise ValueError(f"{len(own)} endings. Give every row the same number, and two or more.")
            own = [f"{columns.text_cell(fields, opening)} {ending}" for ending in own] if opening else own
            target = _index(columns.label_cell(fields, label), len(own)) if labelled and label else None
            yield Example(record.number, (columns.text_cell(fields, prompt), *own), target)

        return collect(table, records, to_examples, self._settings.skip_bad)

    def new_head(self, train: Dataset) -> Head:
        return Head("choice")

    def encode(self, data: Dataset, head: Head, tokenizer: Tokenizer) -> Rows:
        pairs = [(example.texts[0], ending) for example in data.examples for ending in example.texts[1:]]
        prompts, endings = map(list, zip(*pairs, strict=True))
        rows = truncated_rows(prompts, endings, tokenizer, head.max_len, len(pairs) // len(data))
        if data.examples[0].target is not None:
            rows.targets = np.array([example.target for example in data.examples])
        return rows

    def decode(self, data: Dataset, rows: Rows, logits: np.ndarray, head: Head) -> list[Any]:
        return list(softmax(logits.reshape(len(data), -1)))

    def trivial(self, data: Dataset, head: Head) -> list[Any]:
        return [np.bincount([example.target for example in data.examples])] * len(data)

    def score(self, data: Dataset, predictions: Sequence[Any], head: Head) -> Scores:
        gold, chosen = np.array([example.target for example in data.examples]), np.stack(predictions).argmax(1)
        return {
            "accuracy": 100 * float(np.mean(gold == chosen)),
            "constant_prediction": bool(np.ptp(chosen) == 0 < np.ptp(gold)),
        }

    def written(self, example: Example, prediction: Any, head: Head) -> list[dict[str, Any]]:
        best, chances = int(prediction.argmax()), prediction.round(6).tolist()
        row = {"text": example.texts[0], "label": best, "ending": example.texts[1 + best], "probability": chances[best]}
        return [row | {f"p_{index}": chance for index, chance in enumerate(chances)}]
