"""Every change that is made to a corpus's text. Each has a key under `clean`, and is counted in the report."""

import html
import re
from collections.abc import Sequence

# By key: what the report says, with the count of the texts that were changed.
CHANGES = {
    "letters": "mended the garbled letters of {:,} paragraphs",
    "escapes": "restored line breaks that were stored as \\n in {:,} records",
    "gutenberg": "took Project Gutenberg's header, licence and marks for emphasis out of {:,} stretches of text",
    "wiki": "took titles, headings and left-over markup out of {:,} wiki articles",
    "wrapping": "joined hard-wrapped lines in {:,} stretches of text",
}

_MISDECODED = re.compile("â€|[ÂÃ][\x80-\xbf]|[ÐÑ][\x80-\xbf][ÐÑ]")
_ESCAPE = re.compile(r"""\\([n'"\\]|[rt](?![a-z])|x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4})""")
_STORED_BREAK = re.compile(r"""(?<=[.!?])\\n|\\n(?![a-z"'])""")
_COMMAND = re.compile(r"\\(?!x[0-9a-f]{2}|u[0-9a-f]{4})[a-z]{2}")  # as in LaTeX, or in a Windows path

_HEADING = re.compile(r"(?m)^ ?= .* = *$")
_JOINER = re.compile(r" ?@([-,.])@ ?")
_LOOSE_SPACE = re.compile(r" (?=[.,;:!?%)\]](?: |$)|'s\b)|(?<=[(\[]) ", re.MULTILINE)

_ENTITY = re.compile(r"&#?\w{1,10};")
_HIDDEN = "ref|gallery|math|score|mapframe|timeline"
_WIKI_TAGS = f"{_HIDDEN}|references|templatestyles|section|noinclude|includeonly|onlyinclude|nowiki|poem"
_HTML_TAGS = "br|span|div|dl|dd|dt|dfn|small|big|sub|sup|center|font|blockquote|[bipus]"
# By a mark that every match has, as most articles have none and looking for a mark is quick.
_LEFTOVERS = {
    "<": re.compile(rf"(?i)<({_HIDDEN})\b[^<>\n]*(?<!/)>[^<\n]*</\1>|</?({_WIKI_TAGS}|{_HTML_TAGS})(\s[^<>\n]*|/)?>"),
    "__": re.compile(r"__(TOC|FORCETOC|NO[A-Z]{3,}|INDEX|DISAMBIG|HIDDENCAT)__"),
    "formula_": re.compile(r"formula_\d+"),
    "codice_": re.compile(r"codice_\d+"),
    "(": re.compile(r"\((?<= \()[ ,;]*\)"),  # where a template stood
}


def mend_letters(paragraph: str) -> str:
    """Undoes UTF-8 that someone once read as Windows-1252."""
    # ftfy finds such text itself, but more slowly than all the rest of preprocessing.
    if any(mark in paragraph for mark in "€ÂÃÐ") and _MISDECODED.search(paragraph):
        import ftfy

        return ftfy.fix_encoding(paragraph)
    return paragraph


def stores_line_breaks(texts: Sequence[str]) -> bool:
    """Whether the line breaks of these texts are written as a backslash and an n."""
    if any("\n" in text for text in texts):
        return False
    breaks = [len(_STORED_BREAK.findall(text)) for text in texts]
    commands = sum(len(_COMMAND.findall(_STORED_BREAK.sub("", text))) for text in texts)
    is_common = sum(map(bool, breaks)) > max(len(texts) / 2, 2)
    return is_common and sum(breaks) > commands


def restore_escapes(text: str) -> str:
    def meaning(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "r": "", "t": " "}.get(code, code)

    return _ESCAPE.sub(meaning, text)


def tidy_wikitext(text: str) -> str:
    # The word that an <unk> replaced is lost, and the mark itself is no language.
    return _LOOSE_SPACE.sub("", _JOINER.sub(r"\1", _HEADING.sub("", text)).replace("<unk>", ""))


def _unescape(text: str) -> str:
    # Only whole entities: `html.unescape` alone also turns "&copy=1" in an address into "©=1".
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def tidy_extracted(title: str, text: str) -> str:
    """An article from WikiExtractor, which escapes the entities and tags that it fails to remove."""
    first, _, others = text.strip().partition("\n")
    text = _unescape(_unescape(others if _unescape(first.strip()) == _unescape(title) else text))
    for mark, leftover in _LEFTOVERS.items():
        if mark in text:
            text = leftover.sub(" " if mark == "<" else "", text)
    return text
