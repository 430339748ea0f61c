"""Removing what Project Gutenberg adds to a book: its header, credits, licence and marks for emphasis."""

import re

DROPPED = "characters of Project Gutenberg's header and licence"
_START = re.compile(
    r"(?im)^\W{0,3}\*\*\* ?START OF (TH\w+ )?(COPYRIGHTED )?PROJECT GUTENBERG[^*]{0,400}\*+"
    r"|^\*END\*? ?THE SMALL PRINT.*"
)
_END = re.compile(r"(?im)^[ *]{0,6}END OF (TH\w+ )?(COPYRIGHTED )?PROJECT GUTENBERG|^(The )?Project Gutenberg('s| E)")
_END_OF_LICENCE = re.compile(r"hear\s+about\s+new\s+eBooks\.")
_CREDIT = re.compile(r"project\s+gutenberg|gutenberg\.(org|net)|distributed\s+proofread|pgdp\.net")
_OPENING_CREDIT = re.compile(r"(?i)\s*((e-?text )?(produced|prepared|transcribed|scanned) (by|from))")
# Each choice starts with a character, and looks behind only then, which makes the search many times faster.
_MARKS = re.compile(r"\[Illustration[^\]]{0,400}\]|_(?<![^\W_]_)_*(?=\S)|_(?<=\S_)_*(?![^\W_])")


def has_start_mark(text: str) -> bool:
    """The pattern is slow, and most texts lack its words."""
    lower = text.lower()
    return ("gutenberg" in lower or "small print" in lower) and bool(_START.search(text))


class BookFilter:
    """Takes a file's text section by section. The file may be several books, joined."""

    def __init__(self) -> None:
        self._in_book = False

    def __call__(self, text: str) -> str:
        kept, at = [], 0
        while at < len(text):
            if self._in_book:
                end = _END.search(text, at)
                # A header's opening words count only if a start mark follows: a preface may use them too.
                while end and not end[0].lstrip("* ").lower().startswith("end") and not self._starts(text, end.end()):
                    end = _END.search(text, end.end())
                kept.append(_without_credits(text[at : end.start() if end else None]))
            else:
                marks = [found for mark in (_START, _END_OF_LICENCE) if (found := mark.search(text, at))]
                end = min(marks, key=re.Match.start, default=None)
            if not end:
                break
            at, self._in_book = end.end(), not self._in_book
        return "\n\n".join(kept)

    @staticmethod
    def _starts(text: str, at: int) -> bool:
        return bool(_START.search(text, at, at + 20_000))


def _without_credits(text: str) -> str:
    paragraphs = re.split(r"\n[ \t]*\n", text.strip("\n"))
    kept = (
        paragraph
        for index, paragraph in enumerate(paragraphs)
        if len(paragraph) > 2000
        or not (_CREDIT.search(paragraph.lower()) or (index < 3 and _OPENING_CREDIT.match(paragraph)))
    )
    return _MARKS.sub("", "\n\n".join(kept))
