"""`bertforge embed`: a file's vectors, written as they come, so that memory does not grow with the file."""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tqdm import tqdm

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.files.tables import is_table, open_table
from bertforge.files.text import TextFile
from bertforge.tasks import columns
from bertforge.tasks.examples import sample_of
from bertforge.tasks.features import FEATURES, Featurizer, Vectors
from bertforge.tasks.settings import EmbedSettings
from bertforge.tasks.trained import Trained

log = logging.getLogger(__name__)

_CHARACTERS_AT_A_TIME = 1 << 16
_ROW_GROUP_BYTES = 1 << 22  # Parquet keeps a record of each row group until the end
Write = Callable[[Vectors, np.ndarray], None]  # (vectors, the input row of each)


def _texts(settings: EmbedSettings) -> Iterator[str]:
    if (settings.text is None) == (settings.input is None):
        raise UserError('give either text="a text" or input=FILE.')
    path = Path(settings.input or "").expanduser()
    if settings.text is not None:
        yield settings.text
    elif settings.text_column or is_table(path, settings.encoding):
        table = open_table(path, settings.encoding, filter(None, [settings.text_column]))
        sample, records = sample_of(table)
        (name,) = columns.find_texts(sample, path, settings.text_column, pairs=False)
        for record in records:
            try:
                if record.problem:
                    raise ValueError(record.problem)
                yield columns.text_cell(record.fields, name)
            except ValueError as error:
                raise UserError(
                    f"{table.place(record.number)}: {error}".replace(", or set skip_bad=true", "")
                ) from None
    else:
        yield from (line for _, line in TextFile.open(path, settings.encoding).lines())


def in_chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        if (size := size + len(text) + 16) >= _CHARACTERS_AT_A_TIME:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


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
def _writer(path: Path | None, width: int, unit: str) -> Iterator[Write]:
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


@contextmanager
def _without_onednn() -> Iterator[None]:
    """On a CPU it keeps a plan for every shape of batch, and those break the heap up, so that memory creeps."""
    usual, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = usual


def run(settings: EmbedSettings) -> None:
    target = outputs.unused_file(settings.out, "vectors.parquet", (".parquet", ".npy")) if settings.out else None
    if next(_texts(settings), None) is None:
        raise UserError(f"input={settings.input} is empty. Give one text a line.")
    trained = Trained.open(settings.init)
    featurize, model = Featurizer(trained, settings), trained.load(FEATURES, settings)
    texts = vectors = windowed = 0
    bar = tqdm(unit="text", delay=5, mininterval=1 if sys.stderr.isatty() else 30)
    with _writer(target, featurize.width, settings.unit) as write, bar, _without_onednn():
        for chunk in in_chunks(_texts(settings)):
            part = featurize(model, chunk)
            write(part, part.texts + texts)
            texts, vectors, windowed = texts + len(chunk), vectors + len(part.vectors), windowed + part.windowed
            bar.update(len(chunk))
    log.info(
        f"{vectors:,} vectors of width {featurize.width} for {texts:,} texts, {windowed:,} of them in several windows"
        + (f": {target}" if target else "")
    )
