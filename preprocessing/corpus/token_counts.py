"""How often each id occurs, in a small form: the job holds one of these for every work item."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class PackedCounts:
    """NumPy takes it as the array of counts by id."""

    content: bytes

    @classmethod
    def of(cls, counts: np.ndarray) -> "PackedCounts":
        # All the lowest bytes come first, and so on: the higher ones are nearly all zero.
        return cls(zlib.compress(counts.astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes(), 1))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.content), np.uint8).reshape(8, -1).T.copy().view("<i8")[:, 0]
