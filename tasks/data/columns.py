"""Finding a table's text and label columns, and reading their cells."""

import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError
from bertforge.files.tables import records
from bertforge.files.tables.records import MISSING, find_name, listed, value_of

Sample = Sequence[dict[str, Any]]
PAIRS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("text_a", "text_b"), ("text1", "text2")),
    *(("question1", "question2"), ("question", "sentence"), ("#1 String", "#2 String"), ("text", "text_pair")),
)
LABELS = ("gold_label", "label", "labels", "is_duplicate", "class", "target", "category", "sentiment", "quality", "y")
NUMBERS = ("score", "label", "target", "rating", "value", "similarity", "y")
EXPECTED = (*(name for pair in PAIRS for name in pair), *LABELS, *NUMBERS)


def names_in(sample: Sample) -> list[str]:
    return list(dict.fromkeys(name for fields in sample for name in fields))


def told_column(setting: str, wanted: str, sample: Sample, path: Path) -> str:
    names = names_in(sample)
    if any(value_of(fields, wanted) is not MISSING for fields in sample):
        return wanted
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return names[int(wanted) - 1]
    raise UserError(f"{path}: {setting}={wanted} is not one of its columns ({listed(names)}). Name one of those.")


def first_known(sample: Sample, known: Sequence[str]) -> str | None:
    names = names_in(sample)
    return next((name for wanted in known if (name := find_name(names, wanted))), None)


def find_texts(
    sample: Sample, path: Path, text: str | None, pair: str | None = None, pairs: bool = True
) -> tuple[str, ...]:
    """`text` and `pair` are the columns that the user named, if any."""
    if pair and not text:
        raise UserError(f"pair_column={pair} is the second text. Name the first too, with text_column.")
    if text:
        told = {"text_column": text, "pair_column": pair}
        return tuple(told_column(setting, wanted, sample, path) for setting, wanted in told.items() if wanted)
    names, sizes = names_in(sample), records.prose_sizes(sample)
    for known in PAIRS:
        if pairs and all(found := tuple(find_name(names, name) or "" for name in known)):
            return found
    if len(names) == 1 or (name := first_known(sample, records.TEXT_NAMES)):
        return (names[0] if len(names) == 1 else str(name),)
    largest, second, *_ = [*sizes.values(), 0, 0]
    if largest > 3 * second:
        return (next(iter(sizes)),)
    raise UserError(
        f"{path}: it is unclear which column holds the text (found {listed(names)}). Set text_column"
        + (", and pair_column for a pair." if pairs else ".")
    )


def find_label(sample: Sample, path: Path, told: str | None, taken: Sequence[str | None], numeric: bool) -> str:
    if told:
        return told_column("label_column", told, sample, path)
    others = [{name: value for name, value in fields.items() if name not in taken} for fields in sample]
    if name := first_known(others, NUMBERS if numeric else LABELS):
        return name

    def could_be(name: str) -> bool:
        values = [str(fields.get(name, "")).strip() for fields in others]
        if re.search(r"(?i)(^|[\W_])(id|idx|index|nr|no|row)$", name) or "" in values:
            return False
        is_counter = all(value.isdecimal() for value in values) and sorted({*map(int, values)}) == [*map(int, values)]
        return not is_counter and (numeric or len(set(values)) <= max(len(values) / 2, 2))

    if len(candidates := list(filter(could_be, names_in(others)))) == 1:
        return candidates[0]
    raise UserError(
        f"{path}: no column is clearly the label (found {listed(names_in(sample))}). Set label_column; for a file "
        "without labels, use `bertforge predict`."
    )


def cell(fields: dict[str, Any], name: str) -> Any:
    if (value := value_of(fields, name)) is MISSING:
        raise ValueError(f'no "{name}" field (found {listed(fields)}). Mend the row.')
    return value


def text_cell(fields: dict[str, Any], name: str) -> str:
    value = cell(fields, name)
    value = str(value) if type(value) in (int, float) else value
    if (text := records.as_text("" if value is None else value)) is None:
        raise ValueError(f'"{name}" is not text. Mend the row, or set text_column.')
    return text


def label_cell(fields: dict[str, Any], name: str) -> str:
    """The same for 1, "1", " 1" and 1.0, as which a label comes back from a spreadsheet or a data frame."""
    value = cell(fields, name)
    if isinstance(value, list | dict):
        raise ValueError(f'"{name}" holds several values, and an example has one label. Mend the row.')
    if value is None or value != value or not (label := unicodedata.normalize("NFKC", str(value)).strip()):
        raise ValueError(f'"{name}" is empty. Give the row a label.')
    return re.sub(r"^\+?(-?\d+)[.,]0{1,2}$", r"\1", label.replace("−", "-"))


def number_cell(fields: dict[str, Any], name: str) -> float:
    text = label_cell(fields, name)
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f'"{name}" is {text}, which could be thousands or a fraction. Write it without the comma.')
    try:
        if math.isfinite(number := float(text.replace(",", ".").replace("_", "?"))):
            return number
    except ValueError:
        pass
    raise ValueError(f'"{name}" is "{text[:40]}", which is no plain number. Mend the row, or use task=classify.')
