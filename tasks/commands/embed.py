"""`bertforge embed`: a file's vectors, written as they come, so that memory does not grow with the file."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.files.progress import progress_bar
from bertforge.files.tables.formats import is_table, open_table
from bertforge.files.text import TextFile
from bertforge.tasks.commands.vector_files import vector_writer
from bertforge.tasks.data import columns
from bertforge.tasks.data.examples import sample_of
from bertforge.tasks.features import FEATURES, Featurizer
from bertforge.tasks.settings import EmbedSettings
from bertforge.tasks.trained import TrainedModel

log = logging.getLogger(__name__)

_CHARACTERS_AT_A_TIME = 1 << 16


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
                yield columns.text_cell(record.sound().fields, name)
            except ValueError as error:
                raise UserError(f"{table.place(record.number)}: {error}") from None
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


def run(settings: EmbedSettings) -> None:
    target = outputs.unused_file(settings.out, "vectors.parquet", (".parquet", ".npy")) if settings.out else None
    if next(_texts(settings), None) is None:
        raise UserError(f"input={settings.input} is empty. Give one text a line.")
    trained = TrainedModel.open(settings.init)
    featurize, model = Featurizer(trained, settings), trained.load(FEATURES, settings)
    texts = vectors = windowed = 0
    with vector_writer(target, featurize.width, settings.unit) as write, progress_bar(unit="text", delay=5) as bar:
        for chunk in in_chunks(_texts(settings)):
            part = featurize(model, chunk)
            write(part, part.texts + texts)
            texts, vectors, windowed = texts + len(chunk), vectors + len(part.vectors), windowed + part.windowed
            bar.update(len(chunk))
    log.info(
        f"{vectors:,} vectors of width {featurize.width} for {texts:,} texts, {windowed:,} of them in several windows"
        + (f": {target}" if target else "")
    )
