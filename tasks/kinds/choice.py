"""Multiple choice, as in SWAG: each ending is paired with the prompt, and the pairs compete."""

import re
import statistics
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertforge.files.errors import UnclearError, UserError
from bertforge.files.tables.records import Record, find_name, listed, plain_name
from bertforge.model.config import Head
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.tasks.data import cells, columns
from bertforge.tasks.data.examples import Dataset, Example, Scores, collect, new_dataset, softmax
from bertforge.tasks.data.labels import is_spelt_as_missing
from bertforge.tasks.data.rows import Rows, truncated_rows
from bertforge.tasks.data.sample import Sample, open_table, table_options
from bertforge.tasks.settings import TaskSettings

_CONTEXTS = ("sent1", "startphrase", "context", "ctx", "passage", "article", "story", "premise", "text", "sentence")
_QUESTIONS = ("question", "prompt", "query", "goal")
_LISTS = ("choices.text", "endings", "choices", "options")
_LABELS = ("label", "answer", "answer_key", "correct", "correct_answer", "gold", "target")
_ENDING = re.compile(r"(ending|choice|option|answer|ans|opt|sol)(\d+|[a-h])|[a-h]")


class _Columns(NamedTuple):
    prompt: list[str]  # joined in this order
    opening: str | None  # what every ending starts with
    endings: list[str]  # or one that holds a list
    label: str | None


def _by_number(name: str) -> tuple[int, str]:
    return len(plain_name(name)), plain_name(name)


def _ending_columns(sample: Sample) -> list[str]:
    families: dict[str | None, list[str]] = {}
    for name in sample.names:
        if found := _ENDING.fullmatch(plain_name(name)):
            families.setdefault(found[1], []).append(name)
    if len(largest := max(families.values(), key=len, default=[])) > 1:
        return sorted(largest, key=_by_number)
    if lists := list(filter(sample.has, _LISTS)):
        return [find_name(sample.names, lists[0]) or lists[0]]
    raise UserError(
        f"{sample.path}: no endings among {listed(sample.names)}. Name their columns ending0, ending1, ... or "
        "A, B, ..., or give a list called choices."
    )


def _prompt_columns(sample: Sample, taken: list[str | None]) -> list[str]:
    """A context and a question, or either. Another column of text is asked about, unless it only repeats them."""
    free = [name for name in sample.names if name not in taken and sample.words(name)]
    known = [name for names in (_CONTEXTS, _QUESTIONS) if (name := sample.first_known(names, free))]
    said = " ".join(cells.plain_text(sample.rows[0].get(name or "")) for name in (*known, *taken[:1])).casefold()
    others = [
        name
        for name in columns.text_candidates(sample, [*taken, *known])
        if cells.plain_text(sample.rows[0].get(name)).casefold() not in said and (sample.words(name) >= 4 or not known)
    ]
    if known and not others:
        return known
    if len(others) == 1 and not known:
        return others
    raise UnclearError(
        f"{sample.path}: it is unclear which of {listed([*known, *others] or sample.names)} make the prompt. Set "
        "text_column, and pair_column for a question that follows it."
    )


def _index(label: str, endings: tuple[str, ...], first: int) -> int:
    if label.isdecimal() and first <= int(label) < first + len(endings):
        return int(label) - first
    if (letter := re.fullmatch(r"\(?([a-z])[.)]?", label.lower())) and ord(letter[1]) - ord("a") < len(endings):
        return ord(letter[1]) - ord("a")
    last = first + len(endings) - 1
    raise ValueError(f'the label "{label[:40]}" is not known. Give the right ending as {first} to {last}, or a letter.')


class ChoiceTask:
    name = "choice"
    usual_length: int | None = 128

    def __init__(self, settings: TaskSettings) -> None:
        self._settings, self._first = settings, settings.answers_from

    def _columns(self, sample: Sample, labelled: bool) -> _Columns:
        settings = self._settings
        is_codah = sample.names == list("1234567")  # a category, the prompt, four endings and the label
        endings = sample.names[2:6] if is_codah else _ending_columns(sample)
        label = settings.label_column or ("7" if is_codah else sample.first_known(_LABELS))
        opening = sample.first_known(["sent2"]) if sample.has("sent1") else None
        if settings.text_column or settings.pair_column:
            prompt = list(columns.find_texts(sample, settings.text_column, settings.pair_column))
        else:
            prompt = ["2"] if is_codah else _prompt_columns(sample, [opening, label, *endings])
        label = columns.find_label(sample, label, [*prompt, *endings]) if labelled else None
        return _Columns(prompt, opening if [*map(plain_name, prompt)] == ["sent1"] else None, endings, label)

    def _first_number(self, data: Dataset, endings: list[str]) -> int:
        """A 0, or the number of the last ending, shows how the labels count. Else they count as the columns do."""
        labels, count = {example.target for example in data.examples}, len(data.examples[0].texts) - 1
        named = re.search(r"\D([01])$", endings[0])
        if named and named[1] == "0":
            return 0
        if ("0" in labels) != (str(count) in labels):
            return int("0" not in labels)
        if named:
            return 1
        raise UnclearError(
            f"{data.name}: its answers could count from 0 or from 1. Set answers_from=0 or answers_from=1."
        )

    def _finish_labels(self, data: Dataset, endings: list[str]) -> None:
        def places(example: Example) -> list[int]:
            return [at for at, text in enumerate(example.texts[1:]) if cells.plain_label(text) == example.target]

        told, labels = self._settings.missing_labels, {example.target for example in data.examples}
        usual = {label for label in labels if label == "-1" or is_spelt_as_missing(label)}
        is_text = self._first is None and all(places(one) for one in data.examples if one.target not in usual)
        kept = {one.target for one in data.examples if is_text and places(one)}
        data.drop_unlabelled({"", *(usual - kept if told == ["auto"] else told)})
        if is_text:  # each label is the right ending itself
            data.convert_targets(lambda example: places(example)[0], False)
            return
        if self._first is None and any(map(str.isdecimal, labels)):
            self._first = self._first_number(data, endings)
        first = self._first or 0
        data.convert_targets(lambda example: _index(example.target, example.texts[1:], first), self._settings.skip_bad)
        data.read_as += f", answers from {first}" * any(map(str.isdecimal, labels))

    def read(self, path: Path, labelled: bool, part: str | None = None) -> Dataset:
        settings = self._settings
        names = (*_CONTEXTS, *_QUESTIONS, *_LISTS[1:], *_LABELS, "ending0", settings.pair_column, settings.label_column)
        sample = Sample(open_table(path, settings, table_options(settings, names, part=part)))
        chosen = self._columns(sample, labelled)

        def endings_of(fields: dict[str, Any]) -> list[str]:
            if len(chosen.endings) > 1:
                return [cells.text_cell(fields, name) for name in chosen.endings]
            given = cells.unpacked(cells.cell(fields, chosen.endings[0]))
            given = given.get("text", list(given.values())) if isinstance(given, dict) else given
            if not isinstance(given, list) or any(isinstance(one, list | dict) for one in given):
                raise ValueError(f'"{chosen.endings[0]}" is no list of texts. Mend the row.')
            return list(map(cells.plain_text, given))

        def to_example(record: Record) -> Example:
            fields, own = record.fields, endings_of(record.fields)
            if len(own) != max(usual_count, 2):
                raise ValueError(f"{len(own)} endings. Give every row the same number, and two or more.")
            own = [f"{cells.text_cell(fields, chosen.opening)} {ending}" for ending in own] if chosen.opening else own
            prompt = " ".join(cells.text_cell(fields, name) for name in chosen.prompt)
            return Example(
                record.number, (prompt, *own), cells.label_cell(fields, chosen.label) if chosen.label else None
            )

        counts = []
        for fields in sample.rows[:100]:
            with suppress(ValueError):
                counts.append(len(endings_of(fields)))
        usual_count = statistics.mode(counts or [0])
        data = new_dataset(
            sample, prompt=chosen.prompt, endings=[chosen.opening, *chosen.endings], label=[chosen.label]
        )
        collect(data, sample.records, to_example, settings.skip_bad)
        if labelled:
            self._finish_labels(data, chosen.endings)
        return data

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

    def score(self, data: Dataset, predictions: Iterable[Any], head: Head) -> Scores:
        gold, chosen = np.array([example.target for example in data.examples]), np.stack(list(predictions)).argmax(1)
        return {
            "accuracy": 100 * float(np.mean(gold == chosen)),
            "constant_prediction": bool(np.ptp(chosen) == 0 < np.ptp(gold)),
        }

    def written(self, example: Example, prediction: Any, head: Head) -> list[dict[str, Any]]:
        best, chances = int(prediction.argmax()), prediction.round(6).tolist()
        row = {"text": example.texts[0], "label": best, "ending": example.texts[1 + best], "probability": chances[best]}
        return [row | {f"p_{index}": chance for index, chance in enumerate(chances)}]
