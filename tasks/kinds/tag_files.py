"""Words with their tags, from a file with a row for each word or a row for each sentence."""

import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from bertforge.files.errors import UnclearError, UserError
from bertforge.files.tables.columnar import detect_columnar
from bertforge.files.tables.json_records import detect_json
from bertforge.files.tables.records import Record, Table, listed, whole_characters
from bertforge.files.text import TextFile
from bertforge.tasks.data import cells, columns
from bertforge.tasks.data.examples import Dataset, Example, collect, new_dataset
from bertforge.tasks.data.lines import read_text_lines
from bertforge.tasks.data.sample import Sample, open_table, table_options
from bertforge.tasks.kinds import conll, entities
from bertforge.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_WORDS = ("tokens", "words", "token", "word", "form", "text")
_TAGS = ("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label", "entity", "bio", "iob", "upos", "pos")
_OTHER_NAMES = ("id", "sentence", "lemma", "chunk")
_SENTENCE_ID = re.compile(r"(?i)sent(ence)?[\W_]*(id|idx|index|no|nr|num|number)?")


def example_of_text(number: int, text: str) -> Example:
    """Running text, cut into words. Its details are the text, and where each word lies in it."""
    words = pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text)
    return Example(number, tuple(word for word, _ in words), details={"text": text, "spans": [at for _, at in words]})


def _items(value: Any) -> list[str]:
    """A sentence's words or tags, from a list or from a string with spaces between them."""
    value = cells.unpacked(value)
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(one, list | dict) for one in value)):
        raise ValueError("expected a list of words, and a list with a tag for each. Set text_column and label_column.")
    return [whole_characters(str(one)) for one in value] if isinstance(value, list) else cells.plain_text(value).split()


def _first_items(sample: Sample, name: str) -> list[list[str]]:
    """The column's words or tags in the first rows."""
    found: list[list[str]] = []
    for fields in sample.rows[:3000]:
        try:
            found.append(_items(cells.cell(fields, name)))
        except ValueError:  # for the reading itself to report
            found.append([])
    return found


def _has_a_row_for_each_word(sample: Sample, items: dict[str, list[list[str]]]) -> bool:
    if sample.table.format.startswith("CoNLL"):
        return True
    has_lists = any(isinstance(value, list) for value in sample.rows[0].values())
    # "Sentence: 1" numbers a sentence, and is none.
    texts = [rows for rows in items.values() if not all(own[-1].isdecimal() for own in rows if own)]
    return not has_lists and all(sum(map(len, rows)) < 1.5 * len(rows) for rows in texts)


def _word_column(sample: Sample, items: dict[str, list[list[str]]], taken: str | None) -> str:
    """Not the numbers of the words or sentences, nor their tags."""
    flat = {name: [item for own in rows for item in own] for name, rows in items.items() if name != taken}
    variety = {
        name: len(set(own))
        for name, own in flat.items()
        if sum(not re.fullmatch(r"[\d.-]+", item) for item in own) > len(own) / 2
        and not entities.are_entities(set(own))
    }
    variety = {
        name: count for name, count in variety.items() if not _SENTENCE_ID.fullmatch(name) or sample.words(name) > 2
    } or variety
    if name := sample.first_known(_WORDS, variety):
        return name
    if not variety:
        raise UserError(f"{sample.path}: no column holds words (found {listed(sample.names)}). Set text_column.")
    return next(name for name, count in variety.items() if count >= 0.7 * max(variety.values()))


def _tag_column(sample: Sample, items: dict[str, list[list[str]]], word: str) -> str:
    def fits(name: str) -> bool:
        return (
            sum(len(own) == len(words) for own, words in zip(items[name], items[word], strict=True))
            > len(items[word]) / 2
        )

    others = [name for name in items if name != word and fits(name)]
    if not others:
        raise UserError(
            f"{sample.path}: no column has a tag for each word of {listed([word])}. Set label_column; for a file "
            "without tags, use `bertforge predict`."
        )
    tags = {name: [tag for own in items[name] for tag in own] for name in others}
    marked = [name for name in others if entities.are_entities(set(tags[name])) or set(tags[name]) == {"O"}]
    marked = [name for name in marked if "np" not in entities.types_of(set(tags[name]))] or marked  # not the chunks
    if len(marked) < 2 or sample.first_known(_TAGS, marked):
        named = sample.first_known(_TAGS[:3], others) or sample.first_known(_TAGS, marked or others)
        return named or (marked or others)[-1]
    inside = {name: {at for at, tag in enumerate(tags[name]) if tag not in entities.OUTSIDE} for name in marked}
    outer = max(marked, key=lambda name: len(inside[name]))
    if all(inside[name] < inside[outer] or tags[name] == tags[outer] for name in marked):  # the others are nested in it
        return outer
    raise UnclearError(
        f"{sample.path}: several columns hold entities: {listed(marked)}. Set label_column={outer} or another."
    )


def _sentences(sample: Sample, id_column: str | None) -> Iterator[list[Record]]:
    """An empty row, or a new value in the column that numbers the sentences, ends one."""
    sentence: list[Record] = []
    current = ""
    for record in sample.records:
        name = cells.plain_label(record.fields.get(id_column or "")) or current
        follows_gap = sample.table.separator and sentence and record.number > sentence[-1].number + 1
        is_empty = not (record.fields or record.problem)
        if sentence and (is_empty or (name != current if id_column else follows_gap)):
            yield sentence
            sentence = []
        current = name
        if not is_empty:
            sentence.append(record)
    if sentence:
        yield sentence


def _read_word_rows(sample: Sample, word: str, tag: str | None, skip_bad: bool) -> Dataset:
    """An example's details are its words' line numbers. A bad line costs its sentence."""
    id_column = next((name for name in sample.names if _SENTENCE_ID.fullmatch(name) and name not in (word, tag)), None)
    data = new_dataset(sample, words=[word], tags=[tag], sentence=[id_column])
    for sentence in _sentences(sample, id_column):
        words, tags = [], []
        try:
            for record in sentence:
                words.append(cells.text_cell(record.sound().fields, word).strip())
                tags.append(cells.label_cell(record.fields, tag) if tag else "O")
                if not tags[-1]:
                    raise ValueError(f'"{tag}" is empty. Give every word a tag.')
        except ValueError as error:
            data.fault(record.number, error, skip_bad)
            data.skipped += data.skipped[-1:] * (len(sentence) - 1) * (not tag)  # `predict` has a row for each word
        else:
            numbers = tuple(record.number for record in sentence)
            data.add(Example(numbers[0], tuple(words), tuple(tags) if tag else None, None, numbers))
    del data.left_out["empty rows"]  # they ended sentences
    return data.require_examples()


def _read_sentence_rows(sample: Sample, word: str, tag: str | None, skip_bad: bool) -> Dataset:
    def to_example(record: Record) -> Example:
        value = cells.unpacked(cells.cell(record.fields, word))
        if not tag and not isinstance(value, list):
            return example_of_text(record.number, cells.text_cell(record.fields, word))
        words, tags = _items(value), _items(cells.cell(record.fields, tag)) if tag else None
        if tags is not None and len(tags) != len(words):
            raise ValueError(f"{len(words)} words, but {len(tags)} tags. Give every word a tag.")
        return Example(record.number, tuple(words), None if tags is None else tuple(map(cells.plain_label, tags)))

    return collect(new_dataset(sample, words=[word], tags=[tag]), sample.records, to_example, skip_bad)


def _name_numbered_tags(
    data: Dataset, sample: Sample, tag: str, settings: TaskSettings, known: Collection[str]
) -> None:
    found = {one for example in data.examples for one in example.target}
    if names := settings.label_names or sample.table.class_names.get(tag, []):
        data.convert_targets(lambda one: tuple(cells.named_label(own, names) for own in one.target), settings.skip_bad)
    elif all(map(str.isdecimal, found)) and len(found) > 1 and not found <= set(known):
        remedy = "Give their names in order, such as label_names=[O,B-PER,I-PER]"
        if "ner" in tag.lower() or known:
            raise UnclearError(f"{data.name}: its tags are numbers, which do not say where entities are. {remedy}.")
        log.warning("%s: its tags are numbers, so entities cannot be scored. %s", data.name, remedy)


def _open(path: Path, part: str | None, settings: TaskSettings, labelled: bool) -> Table | Dataset:
    """A table; or, for a file of running text, its examples."""
    names = [*_WORDS, *_TAGS, *_OTHER_NAMES, *filter(None, [settings.text_column, settings.label_column])]
    file = None if detect_columnar(path) else TextFile(path, settings.encoding)
    if file and not detect_json(file) and (table := conll.open_conll(file, settings, names, labelled)):
        return table
    if not labelled and (plain := read_text_lines(path, settings)):
        return replace(plain, examples=[example_of_text(one.number, one.texts[0]) for one in plain.examples])
    return open_table(path, settings, table_options(settings, names, part=part))


def read_tags(path: Path, part: str | None, settings: TaskSettings, labelled: bool, known: Collection[str]) -> Dataset:
    """`known` are the tags of the model, if it has been trained."""
    if isinstance(opened := _open(path, part, settings, labelled), Dataset):
        return opened
    sample = Sample(opened)
    items = {name: _first_items(sample, name) for name in sample.names}
    is_by_word = _has_a_row_for_each_word(sample, items)
    tag = sample.told("label_column", settings.label_column) if labelled and settings.label_column else None
    if settings.text_column:
        word = sample.told("text_column", settings.text_column)
    elif labelled or is_by_word or sample.first_known(("tokens", "words")):
        word = _word_column(sample, items, tag)
    else:
        (word,) = columns.find_texts(sample, None, pairs=False)
    if labelled and not tag:
        tag = _tag_column(sample, items | {word: _first_items(sample, word)}, word)
    if tag == word:
        raise UserError(f"{path}: label_column={settings.label_column} holds the words. Name the column of tags.")
    data = (_read_word_rows if is_by_word else _read_sentence_rows)(sample, word, tag, settings.skip_bad)
    if tag:
        _name_numbered_tags(data, sample, tag, settings, known)
    return data
