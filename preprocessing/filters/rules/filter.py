"""A set of published rules as a filter. They were made for English, and so other languages pass unless asked for."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bertforge.preprocessing.filters.base import Dropped, in_batches
from bertforge.preprocessing.filters.languages import Detected, code_of, detected, inherit, is_among
from bertforge.preprocessing.filters.rules.c4 import c4
from bertforge.preprocessing.filters.rules.fineweb import fineweb
from bertforge.preprocessing.filters.rules.gopher import gopher
from bertforge.preprocessing.readers.documents import Document

RULES: dict[str, Callable[[list[Document], Any, Counter[str]], list[Document | Dropped]]] = {
    "gopher": gopher,
    "c4": c4,
    "fineweb": fineweb,
}
ALL = "all"
_BATCH_CHARACTERS = 1 << 18  # whose arrays stay in the processor's cache


def _in_place_of(old: Document, new: Document | Dropped) -> Document | Dropped:
    if new is old or isinstance(new, Dropped):
        return new
    inherit(new, old)
    return Detected(new, old.guess) if isinstance(old, Detected) else new


@dataclass(frozen=True)
class RuleFilter:
    name: str
    keys: Any  # its section of the settings
    languages: tuple[str, ...]

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.keys) | {"rule_languages": list(self.languages)}

    def _judges(self, document: Document, stated: str) -> bool:
        """Whether it is in one of their languages, or in none that is clear."""
        language = stated
        if isinstance(document, Detected):
            guess = document.guess
            is_plainly_judged = stated == "auto" and is_among(guess.best, self.languages)
            language = guess.best if is_plainly_judged or guess.is_credible else stated
        return ALL in self.languages or language == "auto" or is_among(language, self.languages)

    def __call__(self, documents: Sequence[Document], language: str, notes: Counter[str]) -> list[Document | Dropped]:
        if language == "auto" and ALL not in self.languages:
            documents = detected(documents)
        stated = code_of(language)
        chosen = [index for index, document in enumerate(documents) if self._judges(document, stated)]
        notes["documents in other languages were not judged (rule_languages)"] += len(documents) - len(chosen)
        verdicts: list[Document | Dropped] = list(documents)
        for batch in in_batches(chosen, lambda index: sum(map(len, documents[index])), _BATCH_CHARACTERS):
            judged = RULES[self.name]([documents[index] for index in batch], self.keys, notes)
            for index, verdict in zip(batch, judged, strict=True):
                verdicts[index] = _in_place_of(documents[index], verdict)
        return verdicts
