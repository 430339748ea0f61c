"""Records from Parquet and Arrow files, a few at a time."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bertforge.files.archives import OpenFile, Readable, Unpacked, first_bytes, opened
from bertforge.files.errors import UserError
from bertforge.files.tables.records import Record, Table

_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_ROWS_AT_A_TIME = 256


def columnar_format(start: bytes) -> str | None:
    return next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)


def detect_columnar(path: Readable) -> str | None:
    return columnar_format(first_bytes(path, 8))


@contextmanager
def _seekable(stored: OpenFile) -> Iterator[Any]:
    with (
        Unpacked(stored) as unpacked,
        tempfile.TemporaryFile(dir=stored.scratch)
        if unpacked.is_compressed
        else stored.reader(by_ranges=stored.read_at(0, 4) == b"PAR1") as file,
    ):
        if unpacked.is_compressed:
            shutil.copyfileobj(unpacked, file)
            file.seek(0)
        yield file


def _class_names(schema: Any) -> dict[str, list[str]]:
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {name: one[0] if isinstance(one, list) else one.get("feature", one) for name, one in features.items()}
        return {name: one["names"] for name, one in inner.items() if isinstance(one.get("names"), list)}
    return {}


def _batches(file: Any, is_wanted: Callable[[Any], bool], buffer_size: int) -> Iterator[tuple[Any, float]]:
    """Each record batch, with the share of the file that has been read by its end."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def wanted(schema: Any) -> list[str]:
        return [column.name for column in schema if is_wanted(column)] or schema.names

    start, size = file.read(6), file.seek(0, 2)
    file.seek(0)
    if start.startswith(b"PAR1"):
        # Without these two, a row group is read whole, and it may be the whole file.
        parquet, done = pq.ParquetFile(file, buffer_size=buffer_size, pre_buffer=False), 0
        for batch in parquet.iter_batches(_ROWS_AT_A_TIME, columns=wanted(parquet.schema_arrow), use_threads=False):
            done += len(batch)
            yield batch, done / parquet.metadata.num_rows
    elif start == b"ARROW1":
        reader = pa.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index).select(wanted(reader.schema)), (index + 1) / reader.num_record_batches
    else:
        for batch in pa.ipc.open_stream(file):
            yield batch.select(wanted(batch.schema)), file.tell() / size


def read_columnar(table: Table, path: Readable, is_wanted: Callable[[Any], bool] = lambda _: True) -> Iterator[Record]:
    """`is_wanted` is given each column's `pyarrow.Field`. Parquet's other columns are not even fetched."""
    import pyarrow as pa

    with opened(path) as stored, _seekable(stored) as file:
        number, size = 0, stored.size
        try:
            for batch, share in _batches(file, is_wanted, 1 << 23 if stored.is_remote else 1 << 20):
                batch.validate(full=True)
                table.position = int(share * size)
                table.rows = round((number + len(batch)) / share)
                table.class_names = table.class_names if number else _class_names(batch.schema)
                for start in range(0, len(batch), _ROWS_AT_A_TIME):
                    for fields in batch.slice(start, _ROWS_AT_A_TIME).to_pylist():
                        number += 1
                        yield Record(number, fields)
        except (pa.ArrowException, OSError, ValueError) as error:
            if stored.fault:
                raise stored.fault from None
            cause = f"the file is damaged or cut short ({' '.join(str(error).split())[:200]})"
            raise UserError(f"{table.place(number + 1)}: {cause}. Download it again.") from None
