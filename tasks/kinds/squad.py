"""SQuAD's files, and its official scores."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bertforge.files.tables.formats import open_table
from bertforge.files.tables.records import Record
from bertforge.tasks.data import columns
from bertforge.tasks.data.examples import Dataset, Example, collect, sample_of

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LAYOUT = (
    'this is not SQuAD\'s layout. Give "paragraphs" with "context" and "qas", or rows of question, context and answers.'
)


def _answers(question: dict[str, Any], context: str) -> tuple[tuple[int, str], ...]:
    """(offset, text) of each; none if the question cannot be answered."""
    name = question.get("id", columns.text_cell(question, "question")[:60])
    if "answers" not in question:
        raise ValueError(f'question {name} has no "answers". For such a file, use `bertforge predict`.')
    given = question["answers"]
    if isinstance(given, dict):  # as Hugging Face stores them
        answers = tuple(zip(map(int, given["answer_start"]), given["text"], strict=True))
    else:
        answers = tuple((int(answer["answer_start"]), answer["text"]) for answer in given)
    for start, text in answers:
        if start < 0 or not text.strip() or context[start : start + len(text)] != text:
            found = f"It is at {context.find(text)}" if text.strip() and text in context else "It is not in the context"
            raise ValueError(
                f'question {name}: the answer "{text[:40]}" is not at answer_start={start}. {found}: mend it.'
            )
    return () if question.get("is_impossible") else answers


def read_squad(path: Path, encoding: str, labelled: bool, skip_bad: bool) -> Dataset:
    """An example's details are its id, and whether its file is one in which a question may have no answer."""

    def to_examples(record: Record) -> Iterator[Example]:
        try:
            for paragraph in record.fields.get("paragraphs", [record.fields]):
                context = columns.text_cell(paragraph, "context")
                for one in paragraph.get("qas", [paragraph]):
                    target = _answers(one, context) if labelled else None
                    details = {"id": one.get("id"), "may_abstain": "is_impossible" in one or target == ()}
                    yield Example(
                        record.number, (columns.text_cell(one, "question"), context), target, context, details
                    )
        except (KeyError, TypeError, AttributeError):
            raise ValueError(_LAYOUT) from None

    table = open_table(path, encoding, ("question", "context"))
    return collect(table, sample_of(table)[1], to_examples, skip_bad)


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
