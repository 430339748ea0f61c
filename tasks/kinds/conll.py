"""CoNLL and CoNLL-U files, and the schemes in which their tags mark entities."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bertforge.files.errors import UserError
from bertforge.files.text import TextFile
from bertforge.tasks.data.examples import Dataset, Example

_CONLLU_COLUMNS = {"upos": 4, "xpos": 5, "feats": 6, "deprel": 8}
_ENTITY_TAG = re.compile(r"(?i)([BIESLUM])[-_](.+)")


def are_entities(tags: set[str]) -> bool:
    return tags != {"O"} and all(tag == "O" or _ENTITY_TAG.fullmatch(tag) for tag in tags)


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """(type, start, stop) as conlleval finds them, so IOB1, IOB2 and BIOES read alike."""
    found: list[tuple[str, int, int]] = []
    open_type = None
    for at, tag in enumerate(tags):
        parts = _ENTITY_TAG.fullmatch(tag)
        mark, kind = (parts[1].upper(), parts[2]) if parts else ("O", None)
        if kind and kind == open_type and mark in "IELM":
            found[-1] = (kind, found[-1][1], at + 1)
        elif kind:
            found.append((kind, at, at + 1))
        open_type = kind if mark in "BIM" else None
    return found


def as_iob2(tags: Sequence[str]) -> list[str]:
    plain = ["O"] * len(tags)
    for kind, start, stop in entities(tags):
        plain[start:stop] = [f"B-{kind}", *[f"I-{kind}"] * (stop - start - 1)]
    return plain


def _cells(line: str) -> list[str]:
    line = line.strip(" \t")
    return [cell.strip(" ") for cell in re.split("\t+" if "\t" in line else " +", line)] if line.strip() else []


def _tag_column(told: str | None, is_conllu: bool, width: int, path: Path) -> int:
    if width < 2:
        raise UserError(f"{path}: its lines have a word and no tag. For such a file, use `bertforge predict`.")
    if told is None:
        return _CONLLU_COLUMNS["upos"] if is_conllu else width
    if told.isdecimal() and 1 < int(told) <= width:
        return int(told)
    if is_conllu and told.lower() in _CONLLU_COLUMNS:
        return _CONLLU_COLUMNS[told.lower()]
    names = ", upos or xpos" if is_conllu else ""
    raise UserError(f"{path}: label_column={told} is not known. Give 2 to {width}{names}.")


def read_conll(path: Path, encoding: str, label_column: str | None, labelled: bool) -> Dataset:
    """An example is a sentence, with its words' line numbers as its details."""
    file = TextFile.open(path, encoding)
    sample = [cells for _, line in itertools.islice(file.lines(), 2000) if (cells := _cells(line)) and line[0] != "#"]
    if not sample:
        raise UserError(f"{path} has no words. Name a CoNLL file: a word and its tags a line.")
    width = Counter(map(len, sample)).most_common(1)[0][0]
    is_conllu = width >= 10 and sum(cells[0][:1].isdecimal() for cells in sample) > 0.9 * len(sample)
    column = _tag_column(label_column, is_conllu, width, path) if labelled else 1

    data = Dataset(str(path), [])
    words: list[tuple[int, str, str]] = []
    for number, line in itertools.chain(file.lines(), [(0, "")]):
        cells = _cells(line)
        if not cells or cells[0] == "-DOCSTART-":
            if words:
                numbers, texts, tags = zip(*words, strict=True)
                data.add(Example(numbers[0], texts, tags if labelled else None, None, numbers))
            words = []
        elif line[0] == "#" and (is_conllu or (not words and (len(cells) != width or (cells[1:2] and "=" in line)))):
            continue  # elsewhere, "#" is a word
        elif len(cells) != width:
            raise file.error(number, f"the line has {len(cells)} columns, not {width}. Mend it.")
        elif not is_conllu or cells[0].isdecimal():  # 1-2 and 8.1 are no words of their own
            words.append((number, cells[is_conllu], cells[column - 1]))
    if not data.examples:
        raise UserError(f"{path} has no words. Name a CoNLL file: a word and its tags a line.")
    return data
