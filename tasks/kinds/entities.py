"""The schemes in which tags mark entities: IOB1, IOB2 and BIOES, with types or without, in any letter case."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

OUTSIDE = frozenset({"O", "o", "0"})
_TAG = re.compile(r"(?i)([BIESLUM])(?:[-_](.+))?")


@lru_cache(maxsize=1 << 14)
def parse(tag: str) -> tuple[str, str] | None:
    """(mark, type), where the type may be empty. None if the tag is no part of an entity."""
    return (parts[1].upper(), parts[2] or "") if (parts := _TAG.fullmatch(tag)) else None


def are_entities(tags: Collection[str]) -> bool:
    parsed = [parse(tag) for tag in tags if tag not in OUTSIDE]
    return all(parsed) and any(one and (one[1] or one[0] in "BI") for one in parsed)  # L and U alone are plain tags


def types_of(tags: Iterable[str]) -> dict[str, str]:
    """By each type in lower case, its first spelling."""
    spellings: dict[str, str] = {}
    for _, kind in filter(None, map(parse, tags)):
        spellings.setdefault(kind.casefold(), kind)
    return spellings


def tag_of(mark: str, kind: str) -> str:
    return f"{mark}-{kind}" if kind else mark


def entities(tags: Sequence[str], types: Mapping[str, str] | None = None) -> list[tuple[str, int, int]]:
    """(type, start, stop) as conlleval finds them, so all schemes read alike. `types` gives the spellings."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for at, tag in enumerate(tags):
        mark, kind = parse(tag) or ("O", "")
        kind = (types or {}).get(kind.casefold(), kind)
        if mark in "IELM" and is_open and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], at + 1)
        elif mark != "O":
            found.append((kind, at, at + 1))
        is_open = mark in "BIM"
    return found


def as_iob2(tags: Sequence[str], types: Mapping[str, str] | None = None) -> list[str]:
    plain = ["O"] * len(tags)
    for kind, start, stop in entities(tags, types):
        plain[start:stop] = [tag_of("B", kind), *[tag_of("I", kind)] * (stop - start - 1)]
    return plain
