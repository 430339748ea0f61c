"""A plain text file with one text a line."""

import logging
import re
from pathlib import Path

from bertforge.files.tables.formats import is_table
from bertforge.files.tables.records import TEXT_NAMES, find_name
from bertforge.files.text import TextFile
from bertforge.tasks.data.examples import Dataset, Example
from bertforge.tasks.settings import TaskSettings, TextSettings

log = logging.getLogger(__name__)

_BETWEEN_NAMES = re.compile(r"[,;|\t](?: (?=\w+(?:$|[,;|]))|(?=\S))")
_HEADER_NAMES = (*TEXT_NAMES, "sentence1", "premise", "question", "id", "label", "word", "token", "tokens")


def open_plain_text(path: Path, settings: TextSettings, tabs_make_a_table: bool = True) -> TextFile | None:
    """None if the file is a table, or a key says that it is."""
    has_table_key = settings.text_column or settings.separator != "auto" or settings.header != "auto"
    if has_table_key or getattr(settings, "pair_column", None) or is_table(path, settings.encoding):
        return None
    file = TextFile(path, settings.encoding)
    first = [line for line in file.start.split("\n", 50)[:50] if line.strip()]
    if tabs_make_a_table and sum("\t" in line.strip() for line in first) > len(first) / 2:
        return None
    # A header that names a usual column, and is no sentence that happens to start with that word.
    cells = [cell.strip('"') for line in first[:1] for cell in _BETWEEN_NAMES.split(line.strip())]
    if len(cells) > 1 and any(find_name(cells, name) for name in _HEADER_NAMES):
        return None
    if doubt := file.doubt():
        log.warning("%s %s", path, doubt)
    return file


def read_text_lines(path: Path, settings: TaskSettings) -> Dataset | None:
    """An empty line is an example too, so that the predictions line up with the file."""
    if not (file := open_plain_text(path, settings)):
        return None
    data = Dataset(str(path), [], read_as=f"one text a line, {file.encoding}")
    for number, line in file.unchecked_lines():
        if problem := file.undecoded(line):
            data.fault(number, problem, settings.skip_bad)
        else:
            data.add(Example(number, (line,)))
    return data.require_examples()
