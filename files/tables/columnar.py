"""Records from Parquet and Arrow files, a few at a time."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertforge.files.archives import first_bytes, is_compressed, open_bytes
from bertforge.files.errors import UserError
from bertforge.files.tables.records import Record

_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_ROWS_AT_A_TIME = 256


def detect_columnar(path: Path) -> str | None:
    start = first_bytes(path, 8)
    return next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)


@contextmanager
def _seekable(path: Path, scratch: Path | None) -> Iterator[Any]:
    if not is_compressed(path):
        with path.open("rb") as file:
            yield file
        return
    with tempfile.TemporaryFile(dir=scratch) as copy, open_bytes(path) as stream:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def _batches(file: Any, column: str | None) -> Iterator[tuple[Any, float]]:
    """Each record batch, with the share of the file that has been read by its end."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    start, size = file.read(6), file.seek(0, 2)
    file.seek(0)
    if start.startswith(b"PAR1"):
        # Without these two, a row group is read whole, and it may be the whole file.
        parquet, done = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False), 0
        columns = [column] if column in parquet.schema_arrow.names else None
        for batch in parquet.iter_batches(_ROWS_AT_A_TIME, columns=columns, use_threads=False):
            done += len(batch)
            yield batch, done / parquet.metadata.num_rows
    elif start == b"ARROW1":
        reader = pa.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index), (index + 1) / reader.num_record_batches
    else:
        for batch in pa.ipc.open_stream(file):
            yield batch, file.tell() / size


def read_columnar(path: Path, column: str | None = None, scratch: Path | None = None) -> Iterator[Record]:
    """If the file has `column`, the records hold only that. An archive is unpacked in `scratch`."""
    import pyarrow as pa

    number, size = 0, path.stat().st_size
    with _seekable(path, scratch) as file:
        try:
            for batch, share in _batches(file, column):
                batch = batch.select([column]) if column in batch.schema.names else batch
                batch.validate(full=True)
                for start in range(0, len(batch), _ROWS_AT_A_TIME):
                    for fields in batch.slice(start, _ROWS_AT_A_TIME).to_pylist():
                        number += 1
                        yield Record(number, fields, None, int(share * size))
        except (pa.ArrowException, OSError, ValueError) as error:
            cause = f"the file is damaged or cut short ({' '.join(str(error).split())[:200]})"
            raise UserError(f"{path}, row {number + 1}: {cause}. Download it again.") from None
