"""What depends on a text's language: detecting it, and finding where sentences and Chinese words end."""

from collections.abc import Sequence

import numpy as np
import sentencex

from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.readers.documents import Document, gaps_of

_SAMPLE_CHARACTERS, _SAMPLE_PLACES = 3000, 12
_NOT_SEGMENTED = ("ja", "ko")  # their Han characters do not make Chinese words


def detect_language(documents: Sequence[Document]) -> str:
    import py3langid

    paragraphs = [paragraph for document in documents for paragraph in document]
    # Spread by length, so that menus and headings do not outvote the prose.
    ends = np.cumsum(np.fromiter(map(len, paragraphs), np.int64))
    chosen = np.unique(np.searchsorted(ends, np.linspace(0, ends[-1], _SAMPLE_PLACES)))
    return py3langid.classify(" ".join(paragraphs[at][: _SAMPLE_CHARACTERS // len(chosen)] for at in chosen))[0]


def _sentences_of(paragraph: str, language: str) -> list[str]:
    sentences = sentencex.segment(language, paragraph)
    for at in range(len(sentences) - 1, 0, -1):
        # A cut between two letters or digits would change the tokens, and is no sentence end anyway.
        if sentences[at - 1][-1:].isalnum() and sentences[at][:1].isalnum():
            sentences[at - 1] += sentences.pop(at)
    return sentences


def split_sentences(document: Document, language: str) -> list[str]:
    sentences: list[str] = []
    for paragraph in document:
        sentences += _sentences_of(paragraph, language)
    return sentences


def split_spaced_sentences(document: Document, language: str) -> list[str]:
    """Together they are the document's whole text. Each begins with the white space that stands before it."""
    sentences, space = [], ""
    for gap, paragraph in zip(gaps_of(document), document, strict=True):
        space += gap
        parts = _sentences_of(paragraph, language)
        for part in parts if "".join(parts) == paragraph else [paragraph]:  # no character may be lost
            if text := part.rstrip():
                sentences.append(space + text)
                space = part[len(text) :]
            else:
                space += part
    return sentences


def has_chinese_words(language: str) -> bool:
    return language not in _NOT_SEGMENTED


def word_continuations(places: np.ndarray, characters: np.ndarray, sentence_bounds: np.ndarray) -> np.ndarray:
    """Of the `places` that hold Han `characters`, given as code points, those that continue a Chinese word.

    BERT makes a token of each Han character, so the words can be found after tokenizing and the ids stay as they are.
    """
    opens_run = np.ones(len(places), bool)
    opens_run[1:] = np.diff(places) > 1
    opens_run[np.searchsorted(places, sentence_bounds[sentence_bounds <= places.max(initial=-1)])] = True
    if opens_run.all():
        return places[:0]
    import rjieba

    spaced = np.insert(characters, np.flatnonzero(opens_run), ord(" "))
    text, starts_word = spaced.tobytes().decode("utf-32-le"), np.zeros(len(spaced) + 1, bool)
    start = 0
    while start < len(text):  # in parts, as each word comes back as an object
        stop = text.find(" ", start + (1 << 18)) % (len(text) + 1)
        starts_word[start + offsets_of(np.fromiter(map(len, rjieba.cut(text[start:stop])), np.int64))] = True
        start = stop
    return places[~starts_word[:-1][spaced != ord(" ")]]
