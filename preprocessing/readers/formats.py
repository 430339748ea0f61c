"""The table of formats, choosing one from a file's content, and reading a file through it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bertforge.files.errors import UserError
from bertforge.files.tables import delimited
from bertforge.files.tables.columnar import detect_columnar
from bertforge.files.tables.json_records import detect_json
from bertforge.files.tables.records import TEXT_NAMES
from bertforge.files.text import TextFile
from bertforge.preprocessing.readers import mediawiki, plain_text, tables, wet, wikiextractor, wikitext
from bertforge.preprocessing.readers.documents import Document
from bertforge.preprocessing.readers.sections import BROKEN_FILES, SAMPLE_CHARACTERS, Layout, ReadOptions, Section

EMPTY = "empty documents"


@dataclass(frozen=True)
class Format:
    cut: Callable[[TextFile, ReadOptions], Iterator[Section]] | None  # None for a binary format
    parse: Callable[[Section], Iterator[Document]]


FORMATS = {
    "mediawiki": Format(mediawiki.cut, mediawiki.parse),
    "wikiextractor": Format(wikiextractor.cut, wikiextractor.parse),
    "wikitext": Format(wikitext.cut, wikitext.parse),
    "wet": Format(wet.cut, wet.parse),
    "jsonl": Format(tables.cut_json_lines, tables.parse_json_lines),
    "json": Format(tables.cut_json, tables.parse_cells),
    "csv": Format(tables.cut_delimited, tables.parse_cells),
    "tsv": Format(tables.cut_delimited, tables.parse_cells),
    "parquet": Format(None, tables.parse_cells),
    "arrow": Format(None, tables.parse_cells),
    "blocks": Format(plain_text.cut_blocks, plain_text.parse_blocks),
    "lines": Format(plain_text.cut_lines, plain_text.parse_lines),
    "book": Format(plain_text.cut_book, plain_text.parse_book),
}


def _is_table(file: TextFile, sample: str, options: ReadOptions) -> bool:
    """For a file whose name does not say so. Prose has commas too, so a header must name the text, or tabs be even."""
    start = sample[:2000].lower()
    wanted = (*TEXT_NAMES, options.text_field.lower())
    named = re.search(rf"""(?m)(^|[,;|\t]) *"?({"|".join(map(re.escape, wanted))})"? *($|[,;|\t])""", start)
    if not (named or re.search(r"\S\t+\S", start)):
        return False
    dialect = delimited.sniff(file, [options.text_field])
    if dialect.width < 2 or dialect.regularity < 0.9:
        return False
    return bool(named and dialect.header) or (dialect.separator == "\t" and dialect.regularity > 0.98)


def detect_format(file: TextFile, options: ReadOptions) -> str:
    sample = file.head(SAMPLE_CHARACTERS).lstrip()
    suffixes = {suffix.lower() for suffix in file.path.suffixes}
    if re.match(r"(?i)<\?xml|<!doctype|<!--|<html|<(\w+:)?mediawiki", sample):
        if mediawiki.ROOT.search(sample):
            return "mediawiki"
        raise UserError(
            f"{file.path}: this is XML or HTML, but no MediaWiki dump. Extract its text first, or set format=blocks if "
            "it really is plain text."
        )
    if re.match(wet.OPENING, sample):
        return "wet"
    # Look past the first line, so that a broken or foreign one gets an error and not a change of format.
    if any(wikiextractor.OPENING.match(line.lstrip()) for line in sample.split("\n", 5)[:5]):
        return "wikiextractor"
    if name := detect_json(sample):
        return name
    if suffixes & {".jsonl", ".ndjson", ".json"}:
        return "json" if sample.startswith("[") else "jsonl"
    if suffixes & {".csv", ".tsv"} or _is_table(file, sample, options):
        return "csv"
    return "wikitext" if wikitext.is_wikitext(sample) else plain_text.detect_layout(sample)


def _cut(path: Path, options: ReadOptions) -> Iterator[Section]:
    name = options.format if options.format != "auto" else detect_columnar(path)
    file = None if name and not FORMATS[name].cut else TextFile.open(path, options.encoding)
    if file and (cut := FORMATS[name or detect_format(file, options)].cut):
        return cut(file, options)
    return tables.cut_columnar(path, str(name), options)


def cut_file(path: Path, options: ReadOptions) -> Iterator[Section]:
    """Bad input is noted in a section and not raised, so that it is reported in the corpus's order."""
    layout = Layout(path, "unreadable")
    try:
        for section in _cut(path, options):
            layout, is_fatal = section.layout, bool(section.faults) and not options.skip_bad
            yield section
            if is_fatal:
                return
    except UserError as error:
        section = Section(layout, position=path.stat().st_size)
        section.fault(error, BROKEN_FILES)
        yield section


def parse_section(section: Section, options: ReadOptions) -> list[Document]:
    """Counts what it leaves out into the section."""
    documents = list(FORMATS[section.layout.format].parse(section)) if section.text or section.texts else []
    if section.faults and not options.skip_bad:
        raise UserError(f"{section.faults[0]} To leave bad input out instead, set skip_bad=true.")
    section.dropped[EMPTY] += documents.count([])
    return list(filter(None, documents))
