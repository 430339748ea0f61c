"""What a column's labels mean: which of them say that a row has none, and how its numbers are written."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection

from bertforge.files.errors import UnclearError
from bertforge.files.tables.records import listed

_MISSING = {"", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "\\n", "?", "-", "--", "."}
_STAND_INS = ("-1", "-9", "-99", "-100", "-999")
_RARE_SHARE = 0.15
_UNIT = re.compile(r"[$€£¥%]|(?<=\d)[\s'’](?=\d{3})")
_GRAMMARS = {
    "point": re.compile(r"(?i)[+-]?(\d+\.?\d*|\.\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?)(e[+-]?\d+)?"),
    "comma": re.compile(r"(?i)[+-]?(\d+,?\d*|,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)(e[+-]?\d+)?"),
}


def is_spelt_as_missing(label: str) -> bool:
    return label.casefold() in _MISSING


def missing_labels(counts: Counter[str], classes: Collection[str] | None, place: str) -> set[str]:
    """The labels that stand for none. `classes`, in lower case, are those of the model or of the training file."""
    missing = set(filter(is_spelt_as_missing, counts)) - ({"-"} if "+" in counts else set())
    others = set(counts) - missing
    if all(re.fullmatch(r"(?i)-?[\d.,]+|true|false|none", label) for label in others):
        missing |= {label for label in others if label.casefold() == "none"}  # beside words, it is a class
    others -= missing
    stand_ins = others & set(_STAND_INS)
    if classes is not None:
        return {label for label in missing | stand_ins if label.casefold() not in classes}
    if any(label.startswith("-") for label in others - stand_ins) or others in ({"-1", "1"}, {"-1", "+1"}):
        return missing  # a scale that runs below zero
    if others - stand_ins == {"0", "1"} and "-1" in others:
        if counts["-1"] < _RARE_SHARE * counts.total():
            raise UnclearError(
                f"{place}: beside 0 and 1, the -1 of {counts['-1']:,} rows could be a class or mean that there is "
                "none. Set missing_labels=[-1] to leave those rows out, or missing_labels=[] to keep them."
            )
        stand_ins.remove("-1")
    return missing | stand_ins


def _bare(cell: str) -> str:
    return _UNIT.sub("", cell).strip()


def is_number(cell: str) -> bool:
    return any(grammar.fullmatch(_bare(cell)) for grammar in _GRAMMARS.values())


def decimal_mark(cells: Collection[str], separator: str, earlier: str | None, place: str) -> str | None:
    """point or comma, by the cells that only one of them can read; None if it makes no difference."""
    bare = set(map(_bare, cells))
    point, comma = ({cell for cell in bare if grammar.fullmatch(cell)} for grammar in _GRAMMARS.values())
    if len(point) != len(comma):
        return "point" if len(point) > len(comma) else "comma"
    marked = sorted(cell for cell in point | comma if not cell.lstrip("+-").isdecimal())
    if not marked or earlier:
        return earlier
    # What is left is like 1.200. Thousands would stand beside hundreds, and a decimal comma goes with semicolons.
    plain = [abs(int(cell)) for cell in point if cell not in marked]
    if all("." in cell for cell in marked) and max(plain, default=0) < (1 if separator == ";" else 100):
        return "point"
    if all("," in cell for cell in marked) and separator == ";" and max(plain, default=0) < 100:
        return "comma"
    raise UnclearError(
        f"{place}: numbers such as {listed(marked[:3])} could be thousands or a fraction. Set decimal=point or "
        "decimal=comma, for the mark that opens a fraction."
    )


def number_reader(mark: str) -> Callable[[str], float]:
    """A percentage is read as a share, so that 45% and 0.45 agree."""
    fraction, thousands = ".," if mark == "point" else ",."

    def read(cell: str) -> float:
        bare = _bare(cell)
        number = (
            float(bare.replace(thousands, "").replace(fraction, ".")) if _GRAMMARS[mark].fullmatch(bare) else math.nan
        )
        if not math.isfinite(number):
            raise ValueError(f'"{cell[:40]}" is no number with a decimal {mark}. Mend the row, or use task=classify.')
        return number / 100 if "%" in cell else number

    return read
