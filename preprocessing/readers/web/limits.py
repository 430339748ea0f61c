"""Limits on a page, by its content alone.

An HTML parser's time and memory can grow with the square of a page's length, and it cannot be interrupted. So the tags
are counted first. Each limit keeps one such case to seconds, and lies far above what ordinary pages need.
"""

import re
from typing import Any

LARGEST_PAGE = 1 << 23  # bytes; Common Crawl cuts pages off at 5 MiB
MOST_TAGS, MOST_ATTRIBUTES, DEEPEST = 250_000, 500, 256
TOO_LARGE = f"pages of over {LARGEST_PAGE >> 20} MiB"
TOO_MANY_TAGS, TOO_DEEP = "pages with too many tags or attributes", "pages that are nested too deeply"

_MOST_NAMES, _MOST_UNCLOSED, _MOST_COPIES = 10_000, 5000, 1_000_000
_MOST_TEXT_BY_DEPTH = 1 << 28  # the extractor reads an element's text again at each level above it
_FEW_NAMES = 1 << 18  # bytes of a page that cannot hold so many names of attributes that they matter
_MOST_OF = {"option": 10_000, "body": 100, "html": 100}  # the parser goes through all the earlier ones for each
_RAW_TEXT = "|".join(rf"{name}\b[^<]*+(?:<(?!/{name})[^<]*+)*+" for name in ("script", "style"))
_ATTRIBUTE = r"""[\s/]*+[^\s/>][^\s/>=]*+(?:\s*+=\s*+(?:"[^"]*+"|'[^']*+'|[^\s>]*+))?+"""
_USUAL_ATTRIBUTES = r'(?: [a-z-]++="[^"]*+"){0,20}+'  # quicker to match
# (a tag's name, with the slash of an end tag; its attributes; a character of an attribute that is one too many)
_TAG = re.compile(
    rf"<(?:!--(?:-?>|(?:[^-]++|-(?!-!?>))*+)|{_RAW_TEXT}|(/?[a-z][^\s/>]*+)"
    rf"({_USUAL_ATTRIBUTES}(?=>)|(?:{_ATTRIBUTE}){{0,{MOST_ATTRIBUTES}}}+[\s/]*+)([^>]?))",
    re.ASCII,
)
_VALUE = re.compile(r"""=\s*+(?:"[^"]*+"|'[^']*+'|\S*+)|/""")
# These have no content, or end by themselves.
_NEVER_NESTED = frozenset(
    "area base br col embed hr img input link meta param source track wbr "  # noqa: SIM905
    "a body dd dt head html li option p tbody td th tr".split()
)
# One of these that is left open is copied into every later paragraph.
_FORMATTING = frozenset("b big code em font i nobr s small strike strong tt u".split())  # noqa: SIM905


class LeftOutError(Exception):
    """Its message is the reason under which the page is counted."""


def check_tags(html: bytes) -> int:
    """Returns the most elements that are open at once, going by the tags alone."""
    tags = _TAG.findall(html.lower().decode("latin-1"))
    if len(tags) > MOST_TAGS:
        raise LeftOutError(TOO_MANY_TAGS)
    counts: dict[str, int] = {}  # of the open elements, or of all those that are never nested
    unclosed = most_unclosed = formatting = copies = 0
    for name, attributes, excess in tags:
        if excess:
            raise LeftOutError(TOO_MANY_TAGS)
        copies += formatting
        if name[:1] == "/":
            if (name := name[1:]) not in _NEVER_NESTED and counts.get(name):
                counts[name] -= 1
                unclosed -= 1
                formatting -= name in _FORMATTING
        elif name and not (attributes[-1:] == "/" and counts.get("svg")):  # only there does a slash close a tag
            counts[name] = counts.get(name, 0) + 1
            if name not in _NEVER_NESTED:
                unclosed += 1
                formatting += name in _FORMATTING
                most_unclosed = unclosed if unclosed > most_unclosed else most_unclosed
    names = _VALUE.sub(" ", " ".join({tag[1] for tag in tags})).split() if len(html) > _FEW_NAMES else []
    if len({*counts, *names}) > _MOST_NAMES or any(counts.get(name, 0) > most for name, most in _MOST_OF.items()):
        raise LeftOutError(TOO_MANY_TAGS)
    if most_unclosed > _MOST_UNCLOSED or copies > _MOST_COPIES:
        raise LeftOutError(TOO_DEEP)
    return most_unclosed


def check_depth(tree: Any, unclosed: int, characters: int) -> None:
    """Of the parsed page, in which the parser has closed much of what the tags leave open."""
    deepest = min(DEEPEST, _MOST_TEXT_BY_DEPTH // (characters + 1))
    # A table's tag opens four levels.
    if unclosed > deepest // 4 and tree.document.query_selector("body" + ">*" * (deepest + 1)):
        raise LeftOutError(TOO_DEEP)
