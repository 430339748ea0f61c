"""Each document's language: keeping some languages, and telling which documents the rules for English may judge."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bertforge.preprocessing.filters.base import Dropped
from bertforge.preprocessing.filters.detector import detector, sample_of
from bertforge.preprocessing.readers.documents import Document, SpacedDocument, gaps_of, text_of

NO_LANGUAGE = "zxx"  # the detector's answer for numbers, code and noise
# The detector takes some text in the language on the right for the one on the left, so asking for it takes both.
_VARIETIES = {"wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar", "nn": "no", "pcm": "en"}
_BATCH = 256  # samples, so that the detector's arrays stay small
_GUESSES = 3  # that are kept. Close languages, such as Croatian, Bosnian and Serbian, share their probability.
_SURE = 0.65
_SENTENCE = 80  # characters, above which the detector leaves ever less doubt about real prose
_LEAST_LETTERS, _LEAST_PACKED = 0.5, 0.3  # for each character: letters, and bytes once compressed
_NOT_LETTERS = re.compile(r"[\x00-@\[-`{-\xbf\u2000-\u2bff\ufffd]+")


class Guess(NamedTuple):
    scores: dict[str, float]  # of the likeliest languages, best first
    sample: str

    @property
    def best(self) -> str:
        return next(iter(self.scores))

    def score(self, languages: Sequence[str]) -> float:
        return sum(score for code, score in self.scores.items() if is_among(code, languages))

    @property
    def is_credible(self) -> bool:
        """The detector names a language for anything, and is often sure of a rare one for a table or for spam."""
        sample, visible = self.sample, "".join(self.sample.split())
        most_doubt = (1 - _SURE) * (_SENTENCE / max(len(sample), _SENTENCE)) ** 1.5
        return (
            self.best != NO_LANGUAGE
            and 1 - sum(self.scores.values()) <= most_doubt
            and len(_NOT_LETTERS.sub("", visible)) >= _LEAST_LETTERS * len(visible)
            and len(zlib.compress(sample.encode(errors="surrogatepass"), 1)) >= _LEAST_PACKED * len(sample)
            and "lorem ipsum" not in sample.lower()
        )


class Detected(SpacedDocument):
    """A document that carries the detector's guess to the later filters."""

    __slots__ = ("guess",)

    def __init__(self, document: Document, guess: Guess) -> None:
        super().__init__()
        self[:], self.gaps, self.guess = document, gaps_of(document), guess
        inherit(self, document)


def inherit(new: Document, old: Document) -> None:
    """Gives it all that is known of `old` but its text: its id, its URL and so on."""
    for name in SpacedDocument.__slots__:
        if name != "gaps" and hasattr(old, name):
            setattr(new, name, getattr(old, name))


def code_of(given: str) -> str:
    """en for EN and en-GB. YAML reads Norwegian's code as false."""
    code = re.split("[-_]", str(given).lower())[0]
    return {"false": "no", "nb": "no"}.get(code, code)


def is_among(code: str, languages: Sequence[str]) -> bool:
    return code in languages or _VARIETIES.get(code) in languages


def detected(documents: Sequence[Document]) -> list[Detected]:
    """Those that have been through the detector do not go through it again."""
    samples = [sample_of(text_of(document)) for document in documents if not isinstance(document, Detected)]
    guesses = []
    for start in range(0, len(samples), _BATCH):
        some = samples[start : start + _BATCH]
        for sample, scores in zip(some, detector().probabilities(some), strict=True):
            best = np.argsort(-scores, kind="stable")[:_GUESSES]
            guesses.append(Guess({detector().languages[at]: float(scores[at]) for at in best}, sample))
    new = iter(guesses)
    return [one if isinstance(one, Detected) else Detected(one, next(new)) for one in documents]


@dataclass(frozen=True)
class KeepLanguages:
    languages: tuple[str, ...]
    min_score: float | None
    name = "keep_languages"

    @property
    def settings(self) -> dict[str, Any]:
        return {"languages": list(self.languages), "min_language_score": self.min_score}

    def _verdict(self, document: Detected, stated: str, notes: Counter[str]) -> Document | Dropped:
        guess, least = document.guess, self.min_score or 0
        is_wanted, score = is_among(guess.best, self.languages), guess.score(self.languages)
        if is_wanted and score >= least:
            return document
        is_sure = guess.score([_VARIETIES.get(guess.best, guess.best)]) >= _SURE
        if (is_wanted or not is_sure) and is_among(stated, self.languages):
            notes["documents of unclear language kept, as their source states its language"] += 1
            return document
        detail = ", ".join(f"{code} {score:.2f}" for code, score in guess.scores.items())
        if guess.best == NO_LANGUAGE and is_sure:
            return Dropped("in no language", detail)
        if is_wanted:
            return Dropped("language not sure enough (min_language_score)", detail)
        return Dropped(f"language {guess.best}" if is_sure else "language unclear", detail)

    def __call__(self, documents: Sequence[Document], language: str, notes: Counter[str]) -> list[Document | Dropped]:
        stated = code_of(language)
        if stated in self.languages and stated not in detector().languages:
            notes[f"documents kept unchecked, as the detector does not know {stated}"] += len(documents)
            return list(documents)
        return [self._verdict(document, stated, notes) for document in detected(documents)]
