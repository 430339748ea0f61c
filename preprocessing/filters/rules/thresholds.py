"""Holding a batch of documents against a filter's keys."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bertforge.preprocessing.filters.base import Dropped
from bertforge.preprocessing.readers.documents import Document


def ratio(parts: ArrayLike, wholes: ArrayLike) -> np.ndarray:
    return np.asarray(parts) / np.maximum(wholes, 1)


class Verdicts:
    """The first rule that a document breaks is its reason."""

    def __init__(self, documents: list[Document], section: str, keys: Any) -> None:
        self.all: list[Document | Dropped] = list(documents)
        self.is_kept = np.ones(len(documents), bool)
        self._section, self._keys = section, keys

    def check(self, key: str, measured: np.ndarray, fault: str) -> None:
        """`key` starts with min_ or max_. A document exactly at the threshold is kept."""
        if (threshold := getattr(self._keys, key)) is None:
            return
        breaks = measured < threshold if key.startswith("min_") else measured > threshold
        for index in np.flatnonzero(breaks & self.is_kept):
            self.all[index] = Dropped(f"{fault} ({self._section}.{key})", f"{measured[index]:g} against {threshold:g}")
        self.is_kept &= ~breaks
