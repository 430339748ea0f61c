"""Choosing the field of a corpus's records that holds the text."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from bertforge.files.errors import UnclearError, UserError
from bertforge.files.tables.delimited import ABOVE_HEADER
from bertforge.files.tables.records import TEXT_NAMES, find_name, listed, plain_name, prose_sizes
from bertforge.preprocessing.readers.sections import BROKEN_RECORDS


def unclear_field(path: object, sizes: Counter[str]) -> UnclearError:
    largest = [name for name, _ in sizes.most_common(4)]
    shares = ", ".join(f"{listed([name])} {sizes[name] / sizes.total():.0%}" for name in largest)
    several = f", or join several as in text_field={'+'.join(largest[:2])[:120]}" if len(largest) > 1 else ""
    return UnclearError(
        f"{path}: it is unclear which field holds the text (of its prose, {shares}). "
        f"Set text_field={largest[0][:60]} or another{several}."
    )


def check_guessed_field(path: object, field: str, read: int, unread: Counter[str], lenience: int = 1) -> None:
    """The field was chosen by the first records, and the later ones may have their prose elsewhere."""
    others = Counter({name: size for name, size in unread.items() if name not in (BROKEN_RECORDS, ABOVE_HEADER)})
    if others.total() > lenience * read:
        raise unclear_field(path, others + Counter({field: read}))


def choose_field(sample: Sequence[dict[str, Any]], path: object) -> str:
    """The field with most of the prose, unless a smaller one with prose is called text."""
    sizes, found = Counter[str](), prose_sizes(sample)
    spellings: dict[str, str] = {}
    for name, size in found.items():
        sizes[spellings.setdefault(plain_name(name), name)] += size
    if not sizes:  # single words, or nothing
        names = list(dict.fromkeys(name for fields in sample for name in fields))
        usual = [name for wanted in TEXT_NAMES for name in names if find_name([name], wanted)]
        if len(names) <= 1 or usual:
            return [*usual, *names, "text"][0]
        raise UserError(f"{path}: no field holds prose (found {listed(names)}). Set text_field, or leave the file out.")
    (name, largest), (_, second), *_ = [*sizes.most_common(2), ("", 0)]
    stands_out = largest > 2 * second or plain_name(name.rpartition(".")[2]) in map(plain_name, TEXT_NAMES)
    if 2 * largest > sizes.total() and stands_out and find_name(sizes, "text") in (None, name):
        return name
    raise unclear_field(path, sizes)
