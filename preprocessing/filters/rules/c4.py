"""The rules of C4, the corpus of T5 (Raffel et al., 2020). Most remove lines, and what is left must be enough."""

import re
from collections import Counter

import numpy as np

from bertforge.preprocessing import ragged
from bertforge.preprocessing.filter_settings import C4Settings
from bertforge.preprocessing.filters.base import Dropped
from bertforge.preprocessing.filters.rules.lines import lines_of, with_lines
from bertforge.preprocessing.filters.rules.thresholds import Verdicts
from bertforge.preprocessing.filters.rules.words import Words
from bertforge.preprocessing.readers.documents import Document, text_of

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_LINE_ENDS = (".", "?", "!", '"', "'")
# By key, in the order in which they are looked for.
_PHRASES = {
    "lorem_ipsum": ("lorem ipsum",),
    "javascript": ("javascript",),
    "curly_bracket": ("{",),
    "policy": ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies"),
}
_SPOILS_DOCUMENT = {"lorem_ipsum": "placeholder text", "curly_bracket": "a curly bracket"}
_REMOVED = {
    "max_word_length": "lines removed for a very long word",
    "end_punctuation": "lines removed for not ending as a sentence does",
    "min_line_words": "lines removed for having too few words",
    "javascript": "lines removed for naming JavaScript",
    "policy": "lines removed as notices of cookies or terms",
    "citations": "marks of citations removed",
}


def _has_longer_word(line: str, most: int) -> bool:
    # Such a word covers one of these stretches whole, and looking for a space in each is quicker than splitting.
    half = (most + 1) // 2
    may_have = any(line.find(" ", start, start + half) < 0 for start in range(0, len(line) - half + 1, half))
    return may_have and max(map(len, line.split())) > most


def _broken_rule(line: str, cleaned: str, keys: C4Settings, phrases: list[tuple[str, str]]) -> str | None:
    """The key of the first. `cleaned` is the line without its citations."""
    if keys.max_word_length and len(line) > keys.max_word_length and _has_longer_word(line, keys.max_word_length):
        return "max_word_length"
    if keys.end_punctuation and (not cleaned.endswith(_LINE_ENDS) or cleaned.endswith("...")):
        return "end_punctuation"
    if keys.min_line_words and len(line.split(None, min(keys.min_line_words, len(line)))) < keys.min_line_words:
        return "min_line_words"
    if phrases:
        lowered = cleaned.lower()
        return next((key for key, phrase in phrases if phrase in lowered), None)
    return None


def _clean(lines: list[str], keys: C4Settings, removed: Counter[str]) -> list[str] | Dropped:
    """A line that is removed becomes empty."""
    whole, cleaned = "\n".join(lines), lines
    if keys.citations and "[" in whole:
        whole, removed["citations"] = _CITATION.subn("", whole)
        cleaned = whole.split("\n")
    whole = whole.lower()
    # Most documents have none of the phrases, and then no line need be searched.
    phrases = [(key, one) for key, some in _PHRASES.items() if getattr(keys, key) for one in some if one in whole]
    left = []
    for line, new in zip(lines, cleaned, strict=True):
        if key := _broken_rule(line, new, keys, phrases):
            if key in _SPOILS_DOCUMENT:
                return Dropped(f"{_SPOILS_DOCUMENT[key]} (c4.{key})", f"in the line: {line[:100]}")
            removed[key] += 1
        left.append("" if key else new.strip())
    return left


def _enough_sentences(left: list[list[str]], least: int) -> np.ndarray:
    """Each document's number of sentences, or of its lines if even those are enough."""
    counts = np.array([len(lines) - lines.count("") for lines in left])
    doubtful = np.flatnonzero(counts < least)
    by_line = Words([line for index in doubtful for line in left[index] if line]).sentence_counts()
    counts[doubtful] = np.diff(ragged.offsets_of(by_line)[ragged.offsets_of(counts[doubtful])])
    return counts


def c4(documents: list[Document], keys: C4Settings, notes: Counter[str]) -> list[Document | Dropped]:
    """`notes` counts what is removed from the documents that are kept."""
    verdicts, texts = Verdicts(documents, "c4", keys), list(map(text_of, documents))
    removed: list[Counter[str]] = [Counter() for _ in documents]
    left = []
    for index, text in enumerate(texts):
        if isinstance(lines := _clean(lines_of(text), keys, removed[index]), Dropped):
            verdicts.all[index], verdicts.is_kept[index], lines = lines, False, []
        left.append(lines)
    verdicts.check("min_sentences", _enough_sentences(left, keys.min_sentences or 0), "too few sentences")

    for index in np.flatnonzero(verdicts.is_kept).tolist():
        if not any(left[index]):
            verdicts.all[index] = Dropped("no line left")
        elif removed[index].total():
            verdicts.all[index] = with_lines(texts[index], left[index])
            notes.update({f"{_REMOVED[key]} (c4.{key})": count for key, count in removed[index].items() if count})
    return verdicts.all
