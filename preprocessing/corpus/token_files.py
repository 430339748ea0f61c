"""Reading back what the tokenize stage has left in scratch."""

import numpy as np
import pyarrow as pa

from bertforge.files import stores
from bertforge.files.stores import Location
from bertforge.preprocessing import ragged


def names_path(tokens_path: Location) -> Location:
    return tokens_path.with_name(f"{tokens_path.name}.names")


def read_block(path: Location, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """(all marked tokens, every sentence's length)"""
    with stores.open_to_read(path) as file:
        return ragged.from_arrow(pa.ipc.open_file(file).get_batch(batch)["sentences"])


def read_names(path: Location, batch: int) -> pa.RecordBatch:
    """The `id` and `url` of each of the block's documents."""
    with stores.open_to_read(names_path(path)) as file:
        return pa.ipc.open_file(file).get_batch(batch)
