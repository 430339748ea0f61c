"""The rules that FineWeb added to Gopher's and C4's (Penedo et al., 2024)."""

from collections import Counter

import numpy as np

from bertforge.preprocessing.filter_settings import FineWebSettings
from bertforge.preprocessing.filters.base import Dropped
from bertforge.preprocessing.filters.rules.lines import lines_of
from bertforge.preprocessing.filters.rules.repeats import repeated
from bertforge.preprocessing.filters.rules.thresholds import Verdicts, ratio
from bertforge.preprocessing.filters.rules.words import SENTENCE_ENDS, Words
from bertforge.preprocessing.readers.documents import Document, text_of


def _enough_words(texts: list[str], breaks: np.ndarray, most: float) -> np.ndarray:
    """Each text's number of words, or a lower one that is enough for its line breaks. Prose is not split at all."""
    needed = np.minimum(breaks / max(most, 1e-9), [len(text) for text in texts]).astype(np.int64) + 1
    counts = np.array([len(text.split(maxsplit=enough)) for text, enough in zip(texts, needed.tolist(), strict=True)])
    doubtful = np.flatnonzero(ratio(breaks, counts) > most)
    counts[doubtful] = Words([texts[index] for index in doubtful]).counts
    return counts


def fineweb(documents: list[Document], keys: FineWebSettings, notes: Counter[str]) -> list[Document | Dropped]:
    texts = list(map(text_of, documents))
    lines = list(map(lines_of, texts))
    verdicts, line_counts = Verdicts(documents, "fineweb", keys), [len(own) for own in lines]

    punctuated = [sum(line[-1] in SENTENCE_ENDS for line in own) for own in lines]
    verdicts.check("min_punctuated_lines", ratio(punctuated, line_counts), "few lines that end a sentence")
    short = [sum(len(line) <= keys.short_line for line in own) for own in lines]
    verdicts.check("max_short_lines", ratio(short, line_counts), "many short lines")

    breaks = np.array([text.count("\n") for text in texts])
    in_repeats = ratio([repeated(own)[1] for own in lines], np.fromiter(map(len, texts), np.int64) - breaks)
    verdicts.check("max_repeated_line_text", in_repeats, "much text in repeated lines")
    if keys.max_line_breaks is not None:
        words = _enough_words(texts, breaks * verdicts.is_kept, keys.max_line_breaks)
        verdicts.check("max_line_breaks", ratio(breaks, words), "many line breaks")
    return verdicts.all
