"""The languages of many texts at once: py3langid's model and arithmetic, without its loop over bytes."""

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np

from bertforge.preprocessing import ragged

_PLACES, _STRETCH = 5, 160  # a long text is judged by so many stretches of so many characters


def sample_of(text: str) -> str:
    """From all over the text, so that its menu or its footer does not decide."""
    if len(text) > _PLACES * _STRETCH:
        starts = ((2 * place + 1) * len(text) // (2 * _PLACES) - _STRETCH // 2 for place in range(_PLACES))
        text = " ".join(text[start : start + _STRETCH] for start in starts)
    return unicodedata.normalize("NFC", text.lower() if text.isupper() else text)


class Detector:
    """Naive Bayes over n-grams of bytes, which an automaton finds."""

    def __init__(self) -> None:
        from py3langid import langid

        langid.classify("")  # loads the model that the choice of a sentence splitter uses too
        model = langid.IDENTIFIER
        self.languages: list[str] = model.labels
        self._columns = [self.languages.index(code) for code in model.nb_classes]  # Serbian has one for each script
        self._moves, self._rows = np.asarray(model.tk_nextmove), np.asarray(model.tk_row).astype(np.intp) << 8
        self._features = np.asarray(model.tk_output, np.int32)
        self._weights, self._priors = model.nb_ptc.astype(np.float32), model.nb_pc

    def _states(self, data: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """After each byte. A state depends on the last few bytes only, so a few rounds over all of them settle it."""
        states = np.zeros(len(data), self._moves.dtype)
        while True:
            rows = np.roll(self._rows.take(states), 1)
            rows[starts] = self._rows[0]
            before, states = states, self._moves.take(rows + data)
            if np.array_equal(before, states):
                return states

    def probabilities(self, samples: Sequence[str]) -> np.ndarray:
        """[samples, languages]"""
        from scipy.sparse import csr_array

        encoded = [sample.encode(errors="surrogatepass") or b" " for sample in samples]
        sizes = np.fromiter(map(len, encoded), np.int64)
        bounds = ragged.offsets_of(sizes)
        features = self._features.take(self._states(np.frombuffer(b"".join(encoded), np.uint8), bounds[:-1]))
        found = np.flatnonzero(features >= 0)
        entries = np.ones(len(found), np.float32), features[found], np.searchsorted(found, bounds)
        counts = csr_array(entries, shape=(len(samples), len(self._weights)))
        counts.sum_duplicates()
        scores = (counts.log1p() @ self._weights + self._priors) / np.sqrt(sizes)[:, None]
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        by_language = np.zeros((len(samples), len(self.languages)))
        for column, language in enumerate(self._columns):
            by_language[:, language] += odds[:, column]
        return by_language / by_language.sum(axis=1, keepdims=True)


@functools.cache
def detector() -> Detector:
    return Detector()
