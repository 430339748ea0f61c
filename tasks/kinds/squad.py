"""SQuAD's files, and its official scores."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError
from bertforge.files.tables.records import MISSING, Record, listed, value_of
from bertforge.tasks.data import cells
from bertforge.tasks.data.examples import Dataset, Example, collect, new_dataset
from bertforge.tasks.data.sample import Sample, open_table, table_options
from bertforge.tasks.settings import TaskSettings

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LAYOUT = (
    'this is not SQuAD\'s layout. Give "paragraphs" with "context" and "qas", or rows of question, context and answers.'
)
_NESTING = ("data", "paragraphs", "qas")
_COLUMNS = {
    "text_column": ("question", "query"),
    "pair_column": ("context", "passage", "paragraph"),
    "label_column": ("answers", "answer", "answer_text"),
}


def _questions(record: Record) -> Iterator[Record]:
    """A record for each question, with the fields of its paragraph, so that a bad one costs no other."""
    name = next((name for name in record.fields if name.casefold() in _NESTING), None)
    if name is None or isinstance(record.fields[name], str):
        yield record
        return
    inner = record.fields[name]
    outer = {key: value for key, value in record.fields.items() if key not in (name, "id")}
    for one in inner if isinstance(inner, list) else [None]:
        if not isinstance(one, dict):
            yield Record(record.number, {}, _LAYOUT)
        else:
            yield from _questions(Record(record.number, outer | one))


def _listed_answers(fields: dict[str, Any], column: str) -> list[tuple[Any, Any]]:
    """(offset, text), from SQuAD's list of objects, Hugging Face's object of lists, or two columns."""
    given = cells.unpacked(cells.cell(fields, column))
    if not isinstance(given, dict | list) or (given and isinstance(given, list) and not isinstance(given[0], dict)):
        given = {"text": given, "answer_start": cells.unpacked(value_of(fields, "answer_start"))}
    answers: list[tuple[Any, Any]] = []
    for one in given if isinstance(given, list) else [given]:
        starts, texts = value_of(one, "answer_start"), cells.cell(one, "text")
        texts = texts if isinstance(texts, list) else [texts] * bool(cells.plain_text(texts))
        answers += zip(starts if isinstance(starts, list) else [starts] * len(texts), texts, strict=True)
    return answers


def _answers(fields: dict[str, Any], column: str, context: str) -> tuple[tuple[int, str], ...]:
    """(offset, text) of each; none if the question cannot be answered."""
    answers = []
    for given, answer in _listed_answers(fields, column):
        text, start = cells.plain_text(answer), cells.plain_label(given)
        if given is MISSING and context.count(text) == 1:
            start = str(context.find(text))
        if not (start.isdecimal() and text.strip() and context.startswith(text, int(start))):
            found = f"It is at {context.find(text)}" if text.strip() and text in context else "It is not in the context"
            raise ValueError(f'the answer "{text[:40]}" is not at answer_start={start or "(none)"}. {found}: mend it.')
        answers.append((int(start), text))
    return tuple(answers)


def _column(sample: Sample, settings: TaskSettings, key: str) -> str:
    told = getattr(settings, key)
    if name := sample.told(key, told) if told else sample.first_known(_COLUMNS[key]):
        return name
    unlabelled = "; for a file without answers, use `bertforge predict`" if key == "label_column" else ""
    raise UserError(f'{sample.path}: no "{_COLUMNS[key][0]}" among {listed(sample.names)}. Set {key}{unlabelled}.')


def read_squad(path: Path, part: str | None, settings: TaskSettings, labelled: bool) -> Dataset:
    """An example's details are its id, and whether its file is one in which a question may have no answer."""
    names = (*(name for own in _COLUMNS.values() for name in own), settings.pair_column, settings.label_column)
    table = open_table(path, settings, table_options(settings, names, part=part))
    table.records = (question for record in table.records for question in _questions(record))
    sample = Sample(table)
    question, context = _column(sample, settings, "text_column"), _column(sample, settings, "pair_column")
    answers = _column(sample, settings, "label_column") if labelled else None
    name, impossible = sample.first_known(["id", "qid"]), sample.first_known(["is_impossible"])

    def to_example(record: Record) -> Example:
        fields = record.fields
        try:
            texts = cells.text_cell(fields, question), cells.text_cell(fields, context)
            if problem := table.file and table.file.undecoded(f"{fields.get(question)}{fields.get(context)}"):
                raise ValueError(problem)
            if answers and not all(map(str.strip, texts)):
                raise ValueError("the question or its context is empty. Mend the row.")
            target = _answers(fields, answers, texts[1]) if answers else None
        except (ValueError, TypeError, AttributeError) as error:
            which = fields.get(name or "") or listed([cells.plain_text(fields.get(question))])
            raise ValueError(f"question {which}: {error if isinstance(error, ValueError) else _LAYOUT}") from None
        if answers and cells.plain_label(fields.get(impossible or "")).casefold() in ("true", "1"):
            target = ()
        details = {
            "id": cells.plain_text(fields.get(name)) if name else None,
            "may_abstain": impossible in fields or target == (),
        }
        return Example(record.number, texts, target, texts[1], details)

    offsets = sample.first_known(["answer_start"]) if answers else None
    data = new_dataset(
        sample, question=[question], context=[context], answers=[answers, offsets, impossible], id=[name]
    )
    collect(data, sample.records, to_example, settings.skip_bad)
    if len({example.group for example in data.examples}) == 1:  # then a dev set can only be some of its questions
        data.examples = [replace(example, group=None) for example in data.examples]
    if unanswerable := sum(example.target == () for example in data.examples):
        data.read_as += f", {unanswerable:,} questions with no answer"
    return data


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def answer_scores(predicted: str, answers: Sequence[str]) -> tuple[float, float]:
    """(F1, exact match) against the best of the answers, from 0 to 1."""
    words, golds = _words(predicted), [_words(answer) for answer in answers] or [[]]
    overlaps = (
        2 * (Counter(words) & Counter(gold)).total() / (len(words) + len(gold)) if words else gold == []
        for gold in golds
    )
    return float(max(overlaps)), float(words in golds)
