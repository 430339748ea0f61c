"""The quality and repetition rules of Gopher's corpus, MassiveText (Rae et al., 2021)."""

import re
from collections import Counter

import numpy as np

from bertforge.preprocessing.filter_settings import GopherSettings
from bertforge.preprocessing.filters.base import Dropped
from bertforge.preprocessing.filters.rules.lines import lines_of
from bertforge.preprocessing.filters.rules.repeats import repeated, repeated_ngrams
from bertforge.preprocessing.filters.rules.thresholds import Verdicts, ratio
from bertforge.preprocessing.filters.rules.words import Words
from bertforge.preprocessing.readers.documents import Document, text_of

_BULLETS, _ELLIPSES = ("•", "-"), ("...", "…")
_BLANK_LINES = re.compile("\n\n+")
_TOP_NGRAMS, _REPEATED_NGRAMS = range(2, 5), range(5, 11)


def _check_quality(
    verdicts: Verdicts, texts: list[str], lines: list[list[str]], words: Words, stop_words: list[str]
) -> None:
    counts = words.sums(~words.is_punctuation)
    verdicts.check("min_words", counts, "too few words")
    verdicts.check("max_words", counts, "too many words")
    mean_lengths = ratio(words.sums(words.lengths * ~words.is_punctuation), counts)
    verdicts.check("min_word_length", mean_lengths, "short words")
    verdicts.check("max_word_length", mean_lengths, "long words")

    verdicts.check("max_hashes", ratio([text.count("#") for text in texts], words.counts), "many # signs")
    ellipses = [sum(map(text.count, _ELLIPSES)) for text in texts]
    verdicts.check("max_ellipses", ratio(ellipses, words.counts), "many ellipses")

    line_counts = [text.count("\n") + 1 for text in texts]  # blank ones too
    bullets = [sum(line.startswith(_BULLETS) for line in own) for own in lines]
    verdicts.check("max_bullet_lines", ratio(bullets, line_counts), "a list of bullets")
    cut_off = [sum(line.endswith(_ELLIPSES) for line in own) for own in lines]
    verdicts.check("max_ellipsis_lines", ratio(cut_off, line_counts), "many lines that end in an ellipsis")

    verdicts.check("min_letter_words", ratio(words.sums(words.has_letter), words.counts), "few words with a letter")
    verdicts.check("min_stop_words", words.how_many_of(stop_words), "too few stop words")


def _check_repetition(
    verdicts: Verdicts, texts: list[str], lines: list[list[str]], words: Words, keys: GopherSettings
) -> None:
    sizes = np.fromiter(map(len, texts), np.int64)
    for unit, parts in (("paragraph", [_BLANK_LINES.split(text) for text in texts]), ("line", lines)):
        counts, characters = np.array([repeated(own) for own in parts]).T
        verdicts.check(f"max_repeated_{unit}s", ratio(counts, [len(own) for own in parts]), f"repeated {unit}s")
        verdicts.check(f"max_repeated_{unit}_text", ratio(characters, sizes), f"much text in repeated {unit}s")

    for ngrams in repeated_ngrams(words, max(_REPEATED_NGRAMS)):
        n = ngrams.n
        if n in _TOP_NGRAMS:
            verdicts.check(f"max_top_{n}gram", ratio(ngrams.top_characters(), sizes), f"one {n}-gram all over")
        elif n in _REPEATED_NGRAMS and (most := getattr(keys, key := f"max_repeated_{n}grams")) is not None:
            characters = ngrams.repeated_characters(np.where(verdicts.is_kept, most * sizes, np.inf))
            verdicts.check(key, ratio(characters, sizes), f"repeated {n}-grams")


def gopher(documents: list[Document], keys: GopherSettings, notes: Counter[str]) -> list[Document | Dropped]:
    texts = list(map(text_of, documents))
    lines = list(map(lines_of, texts))
    verdicts, words = Verdicts(documents, "gopher", keys), Words(texts)
    _check_quality(verdicts, texts, lines, words, keys.stop_words)
    _check_repetition(verdicts, texts, lines, words, keys)
    return verdicts.all
