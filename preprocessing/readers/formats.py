"""The table of formats, and reading a file through it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bertforge.files.archives import OpenFile, first_bytes, opened
from bertforge.files.errors import UserError
from bertforge.files.stores import Location
from bertforge.files.tables.columnar import columnar_format
from bertforge.files.text import BinaryFileError, TextFile
from bertforge.preprocessing.readers import cleaning, jats, mediawiki, plain_text, tables, wikiextractor, wikitext
from bertforge.preprocessing.readers.archives import companions
from bertforge.preprocessing.readers.archives.members import archive_kind
from bertforge.preprocessing.readers.archives.parsing import parse_members
from bertforge.preprocessing.readers.archives.reading import KINDS as ARCHIVES
from bertforge.preprocessing.readers.archives.reading import ArchiveCutter
from bertforge.preprocessing.readers.detection import TAG as TAG
from bertforge.preprocessing.readers.detection import detect_format
from bertforge.preprocessing.readers.documents import Document, id_of, url_of
from bertforge.preprocessing.readers.sections import Layout, ReadOptions, Section
from bertforge.preprocessing.readers.web import pages, warc, wet

EMPTY = "empty documents"
_READ_TWICE = ("json", "parquet", "arrow")
_START = 512  # bytes, by which a binary format is known


@dataclass(frozen=True)
class Format:
    cut: Callable[[TextFile, ReadOptions], Iterator[Section]] | None  # None if it is read as bytes
    parse: Callable[[Section], Iterator[Document]]
    cut_bytes: Callable[[OpenFile, ReadOptions], Iterator[Section]] | None = None


FORMATS = {
    "mediawiki": Format(mediawiki.cut, mediawiki.parse),
    "wikiextractor": Format(wikiextractor.cut, wikiextractor.parse),
    "wikitext": Format(wikitext.cut, wikitext.parse),
    "wet": Format(wet.cut, wet.parse),
    "jsonl": Format(tables.cut_json_lines, tables.parse_json_lines),
    "json": Format(partial(tables.cut_text_table, "json"), tables.parse_cells),
    "csv": Format(partial(tables.cut_text_table, "csv"), tables.parse_cells),
    "tsv": Format(partial(tables.cut_text_table, "tsv"), tables.parse_cells),
    "parquet": Format(None, tables.parse_cells, partial(tables.cut_columnar, "parquet")),
    "arrow": Format(None, tables.parse_cells, partial(tables.cut_columnar, "arrow")),
    "warc": Format(None, warc.parse, warc.cut),
    "html": Format(None, pages.parse, pages.cut),
    "jats": Format(jats.cut, jats.parse),
    "blocks": Format(plain_text.cut_blocks, plain_text.parse_blocks),
    "lines": Format(plain_text.cut_lines, plain_text.parse_lines),
    "book": Format(plain_text.cut_book, plain_text.parse_book),
}


def _sections(stored: OpenFile, options: ReadOptions) -> Iterator[Section]:
    name, file, start = options.format, None, first_bytes(stored, _START)
    if kind := archive_kind(start):
        yield from ArchiveCutter(stored, kind, options, _cut).sections()
        return
    reason = companions.why_not_of_format(str(stored), name)
    if reason and not (name == "html" and pages.OPENING.match(start.decode("utf-8-sig", "ignore").lstrip())):
        yield Section(Layout(str(stored), "none"), dropped=Counter([reason]))
        return
    if name == "auto":
        name = columnar_format(start) or ("warc" if warc.is_warc(stored, start) else name)
    if name == "auto" or FORMATS[name].cut:
        file = TextFile(stored, options.encoding)
        if file.is_binary and stored.location is None:
            raise BinaryFileError(f"{stored}: this is a binary file, and not text. Leave it out.")
        name = detect_format(file, options) if name == "auto" else name
    stored.is_read_once, chosen = name not in _READ_TWICE, FORMATS[name]
    if chosen.cut_bytes:
        yield from chosen.cut_bytes(stored, options)
    elif file and chosen.cut:
        doubt = file.doubt()
        for section in chosen.cut(file, options):
            section.doubt = doubt if section.layout.encoding == file.encoding else None
            yield section


def _cut(stored: OpenFile, options: ReadOptions) -> Iterator[Section]:
    """Of a file, or of an archive's member."""
    layout, is_first = Layout(str(stored), "unreadable"), True
    try:
        for section in _sections(stored, options):
            layout, is_fatal = section.layout, bool((section.inner or section).faults) and not options.skip_bad
            section.is_first, is_first = is_first, False
            yield section
            if is_fatal:
                return
    except UserError as error:
        is_member = stored.location is None
        section = Section(layout, position=0 if is_member else stored.size)
        # A member that is named as text and is not is damaged.
        section.broken(error, is_member and not {".txt", ".jsonl", ".json", ".csv", ".xml"} & {*stored.suffixes})
        yield section


def cut_file(path: Location, options: ReadOptions) -> Iterator[Section]:
    """Bad input is noted in a section and not raised, so that it is reported in the corpus's order."""
    with opened(path, options.scratch) as stored:
        for section in _cut(stored, options):
            if stored.fault:  # the store has failed, whatever the reader has made of that
                break
            yield section
        if stored.fault:
            raise stored.fault


def _mend_letters(section: Section, document: Document) -> Document:
    for at, paragraph in enumerate(document):
        if not paragraph.isascii():
            document[at] = section.change("letters", cleaning.mend_letters, paragraph)
    return document


def parse_section(section: Section, options: ReadOptions) -> list[Document]:
    """Counts what it leaves out and changes into the section."""
    if section.question:
        raise section.question
    section.clean, section.chapter = options.clean, options.chapter
    is_archive, documents = section.layout.format in ARCHIVES, list[Document]()
    if is_archive:
        documents = parse_members(section, options, _cut, parse_section)
    elif section.text or section.texts or section.packed:
        documents = list(FORMATS[section.layout.format].parse(section))
    if section.faults and not options.skip_bad:
        raise UserError(f"{section.faults[0]} To leave bad input out instead, set skip_bad=true.")
    if is_archive:
        return documents
    for empty in itertools.filterfalse(None, documents):
        section.leave_out(EMPTY, id_of(empty), url_of(empty))
    return [_mend_letters(section, document) for document in documents if document]
