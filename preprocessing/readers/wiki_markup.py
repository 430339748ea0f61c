"""An article's prose from its wikitext, parsed by mwparserfromhell. Templates are not expanded."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import mwparserfromhell
from mwparserfromhell import nodes

# These English names work in every wiki, beside the local ones from the dump's header.
_HIDDEN_NAMESPACES = {"file", "image", "media", "category"}
_MEDIA = re.compile(r"(?i)\.(jpe?g|png|svg|gif|tiff?|webp|og[gav]|webm|pdf|djvu|mid|wav|flac|mp3)$")
_LANGUAGE = re.compile(r"[a-z]{2,3}(-[a-z]+)*|simple")
_HIDDEN_TAGS = {
    *("ref", "references", "table", "tr", "td", "th", "math", "chem", "ce", "gallery", "imagemap", "timeline"),
    *("score", "graph", "mapframe", "source", "syntaxhighlight", "pre", "code", "hiero", "templatestyles", "nowiki"),
}
# Comments and footnotes are half of an article's markup, and parsing them would be half of the time.
_UNPARSED = re.compile(r"(?is)<!--.*?(?:-->|\Z)|<ref\b[^<>]*/>|<ref\b[^<>]*>(?:[^<]++|<(?!/?ref\b))*+</ref\s*>")
_STYLE = re.compile(r"''+|__[A-Z]+__")
_LEFTOVER = re.compile(r"\{\{|\}\}|\[\[|\]\]|\{\||\|\}|\|\||^[|!]|^=.*=$|</?[a-zA-Z][^<>]*>|\[https?:")
_EMPTIED = re.compile(r" ?\([\s,;:]*\)|(?<=\()[\s,;:]+|(?<=\w) +(?=[,.;)](?:\s|$))")
_RANGE_WORDS = ("to", "and", "or", "by", "x", "-", "–")


def _template(node: Any, hidden: Collection[str]) -> str:
    """The few templates that stand for words of the sentence."""
    name = str(node.name).strip().lower()
    if name not in ("convert", "cvt", "lang", "nowrap", "nobr", "transl", "ndash", "mdash", "snd", "nbsp"):
        return ""
    values = [_plain(parameter.value, hidden).strip() for parameter in node.params if not parameter.showkey]
    if name in ("convert", "cvt"):
        return " ".join(values[: 4 if values[1:2] and values[1] in _RANGE_WORDS else 2])
    return {"ndash": "–", "mdash": "—", "snd": " – ", "nbsp": " "}.get(name) or "".join(values[-1:])


def _link(node: Any, hidden: Collection[str]) -> str:
    target = _plain(node.title, hidden).strip()
    prefix, colon, _ = target.partition(":")
    if colon and (prefix.strip().lower() in hidden or _MEDIA.search(target)):
        return ""
    if node.text is not None:
        return _plain(node.text, hidden)
    return "" if colon and _LANGUAGE.fullmatch(prefix) else target.lstrip(":")


def _plain(code: Any, hidden: Collection[str]) -> str:
    parts = []
    for node in code.nodes if code else ():
        if isinstance(node, nodes.Text):
            parts.append(node.value)
        elif isinstance(node, nodes.Wikilink):
            parts.append(_link(node, hidden))
        elif isinstance(node, nodes.Template):
            parts.append(_template(node, hidden))
        elif isinstance(node, nodes.HTMLEntity):
            parts.append(node.normalize().encode(errors="ignore").decode())
        elif isinstance(node, nodes.ExternalLink):
            parts.append(_plain(node.title, hidden))
        elif isinstance(node, nodes.Tag) and (name := str(node.tag).lower()) not in _HIDDEN_TAGS:
            parts.append(" " if name in ("br", "dd") else _plain(node.contents, hidden))
    return "".join(parts)


def _without_tables(text: str) -> str:
    """By lines, as MediaWiki finds them: the library gives up on a table with one unclosed tag in it."""
    kept, depth = [], 0
    for line in text.split("\n"):
        start = line.lstrip(" :")
        depth += start.startswith("{|")
        if not depth:
            kept.append(line)
        elif start.startswith("|}") and not start.startswith("|}}"):
            depth -= 1
    return text if depth else "\n".join(kept)  # a template may close a table


def paragraphs(wikitext: str, namespaces: Collection[str]) -> Iterator[str]:
    """`namespaces` are the wiki's own names, in lower case, for files and categories."""
    text = _STYLE.sub("", _without_tables(_UNPARSED.sub("", wikitext)))
    for line in _plain(mwparserfromhell.parse(text), {*namespaces, *_HIDDEN_NAMESPACES}).split("\n"):
        line = _EMPTIED.sub("", " ".join(line.split()))
        if re.search(r"\w", line) and not _LEFTOVER.search(line):  # markup that never closed spoils its line
            yield line
