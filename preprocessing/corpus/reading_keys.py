"""Refusing a key for reading files that none of the corpus's files has a use for."""

from collections.abc import Generator
from contextlib import closing
from typing import cast

from bertforge.files.errors import UserError
from bertforge.preprocessing.corpus.sources import Corpus, CorpusFile
from bertforge.preprocessing.readers.formats import FORMATS, cut_file

_TABLES = ("jsonl", "json", "csv", "tsv", "parquet", "arrow")
# By key: what a file must be, and the formats that are.
_NEEDS = {
    "text_field": ("has fields or columns", _TABLES),
    "separator": ("is CSV or TSV", ("csv", "tsv")),
    "header": ("is CSV or TSV", ("csv", "tsv")),
    "encoding": ("is a text file", tuple(name for name, one in FORMATS.items() if one.cut or name == "html")),
}


def _may_be(file: CorpusFile, formats: tuple[str, ...]) -> bool:
    """An archive may hold anything. So may an unreadable file, which gets its own error later."""
    with closing(cast(Generator, cut_file(file.path, file.options))) as sections:
        first = next(sections, None)
    return first is not None and first.layout.format in (*formats, "unreadable", "zip", "tar")


def check_reading_keys(corpus: Corpus) -> None:
    for key, (need, formats) in _NEEDS.items():
        # Parquet and Arrow are always in UTF-8.
        for value in sorted({getattr(file.options, key) for file in corpus.files} - {"auto", "utf-8"}):
            if not any(_may_be(file, formats) for file in corpus.files if getattr(file.options, key) == value):
                raise UserError(f"{key}={value} has no effect, as no file {need}. Leave it out, or set format=.")
