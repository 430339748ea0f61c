"""Writing vectors as they come: to Parquet, to .npy, or to standard output as JSON lines."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bertforge.files import outputs
from bertforge.tasks.features import Vectors

_ROW_GROUP_BYTES = 1 << 22  # Parquet keeps a record of each row group until the end
Write = Callable[[Vectors, np.ndarray], None]  # (vectors, the input row of each)


def _table(part: Vectors, rows: np.ndarray) -> pa.Table:
    named = {
        name: pa.array(values, pa.string() if isinstance(values, list) else None)
        for name, values in part.columns.items()
    }
    return pa.table(
        {"row": rows, **named, "vector": pa.FixedSizeListArray.from_arrays(part.vectors.ravel(), part.vectors.shape[1])}
    )


@contextmanager
def _parquet_writer(path: Path) -> Iterator[Write]:
    held: list[pa.Table] = []
    with outputs.new_file(path) as temporary, ExitStack() as stack:
        writer = None

        def flush() -> None:
            nonlocal writer
            options = {"use_dictionary": False, "compression": "none"}  # neither gains anything on such numbers
            writer = writer or stack.enter_context(pq.ParquetWriter(temporary, held[0].schema, **options))
            writer.write_table(pa.concat_tables(held))
            held.clear()

        def write(part: Vectors, rows: np.ndarray) -> None:
            if sum(table.nbytes for table in held) >= _ROW_GROUP_BYTES:
                flush()
            held.append(_table(part, rows))

        yield write
        flush()


@contextmanager
def _growing_array(path: Path, dtype: str, shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], Any]]:
    """NumPy pads a header so that the first size can be rewritten in place."""
    with outputs.new_file(path) as temporary, temporary.open("wb") as file:
        header = {"descr": dtype, "fortran_order": False, "shape": (0, *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        yield lambda values: file.write(values.astype(dtype).tobytes())
        count = (file.tell() - start) // np.empty(shape, dtype).nbytes
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (count, *shape)})


@contextmanager
def vector_writer(path: Path | None, width: int, unit: str) -> Iterator[Write]:
    if path is None:
        yield lambda part, rows: print(*map(json.dumps, _table(part, rows).to_pylist()), sep="\n")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if path.suffix.lower() == ".parquet":
            yield stack.enter_context(_parquet_writer(path))
            return
        add_vectors, add_rows = stack.enter_context(_growing_array(path, "<f4", (width,))), None
        if unit != "text":
            beside = outputs.unused_file(str(path.with_suffix(".rows.npy")), "", (".npy",))
            add_rows = stack.enter_context(_growing_array(beside, "<i8", ()))

        def write(part: Vectors, rows: np.ndarray) -> None:
            add_vectors(part.vectors)
            if add_rows:
                add_rows(rows)

        yield write
