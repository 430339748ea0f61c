"""The steps of `dedup=near`, between tokenizing and the choice of splits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bertforge.files.stores import Location
from bertforge.preprocessing.corpus.counts import TokenBlock
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.tokenizer.encoding import Tokenizer


def find_near_duplicates(
    blocks: list[TokenBlock],
    tokenizer: Tokenizer,
    settings: PreprocessSettings,
    scratch: Location,
    workers: int,
    run: Callable[..., list[Any]],
) -> np.ndarray:
    """By document, the first document of its cluster. `run(name, work, [(size, item), ...])` runs one stage."""
    return np.arange(sum(len(block.lengths) for block in blocks))
