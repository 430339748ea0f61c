"""The table of formats, choosing one from a file's content, and reading a file through it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bertforge.files.archives import OpenFile, opened
from bertforge.files.errors import UnclearError, UserError
from bertforge.files.stores import Location
from bertforge.files.tables import delimited
from bertforge.files.tables.columnar import detect_columnar
from bertforge.files.tables.formats import is_named_as_table
from bertforge.files.tables.json_records import detect_json
from bertforge.files.tables.records import TEXT_NAMES, find_name
from bertforge.files.text import TextFile
from bertforge.preprocessing.readers import cleaning, mediawiki, plain_text, tables, wet, wikiextractor, wikitext
from bertforge.preprocessing.readers.documents import Document
from bertforge.preprocessing.readers.sections import BROKEN_FILES, SAMPLE_CHARACTERS, Layout, ReadOptions, Section

TAG = re.compile(r"</[a-zA-Z][\w:-]*>|<[a-zA-Z][\w:-]*(\s+[\w:-]+=[^<>]*|\s*/)>|(?i:<(p|br|li|hr)>)")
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
    "json": Format(partial(tables.cut_text_table, "json"), tables.parse_cells),
    "csv": Format(partial(tables.cut_text_table, "csv"), tables.parse_cells),
    "tsv": Format(partial(tables.cut_text_table, "tsv"), tables.parse_cells),
    "parquet": Format(None, tables.parse_cells),
    "arrow": Format(None, tables.parse_cells),
    "blocks": Format(plain_text.cut_blocks, plain_text.parse_blocks),
    "lines": Format(plain_text.cut_lines, plain_text.parse_lines),
    "book": Format(plain_text.cut_book, plain_text.parse_book),
}


def _is_table(file: TextFile, sample: str, options: ReadOptions) -> bool:
    """For a file whose name does not say so. Prose has commas too, so a header must name the text, or tabs be even."""
    wanted = (*TEXT_NAMES, *options.table.names)
    first_cells = re.findall(r"""(?m)(?:^|(?<=[,;|\t])) *"?([^,;|\t\n"]{1,60}?)"? *(?=$|[,;|\t])""", sample[:500])
    is_named = any(find_name(first_cells, name) for name in wanted)
    if not (is_named or re.search(r"\t(?<=\S\t)\t*\S", sample[:2000])) or re.search(r"(?m)^\|? ?:?-{3,}:? ?\|", sample):
        return False  # the last is a table in Markdown, which is part of a text
    if options.separator != "auto":
        return True
    dialect = delimited.sniff(file, options.table)
    if len(dialect.names) < 2 or dialect.regularity < 0.7:
        return False
    return any(find_name(dialect.names, name) for name in wanted) or (
        dialect.separator == "\t" and dialect.regularity > 0.98
    )


def _markup(file: TextFile, sample: str) -> str | None:
    """The name of the file's markup. A text with a few tags in it, as Markdown may have, has none."""
    if sample.startswith("{\\rtf"):
        return "RTF"
    tagged = sum(len(line) for line in sample.split("\n") if "<" in line and TAG.search(line))
    is_named = bool({".html", ".htm", ".xhtml", ".xml"} & {suffix.lower() for suffix in file.path.suffixes})
    is_declared = re.match(r"(?is)(<!--.*?-->\s*)?(<\?xml|<!doctype|<html)", sample)
    is_enclosed = sample.startswith("<") and (tagged > len(sample) / 2 or len(TAG.findall(sample)) > len(sample) / 500)
    return "XML or HTML" if is_declared or (tagged and is_named) or (tagged and is_enclosed) else None


def detect_format(file: TextFile, options: ReadOptions) -> str:
    sample = file.start[:SAMPLE_CHARACTERS].lstrip()
    if sample.startswith("<") and mediawiki.ROOT.search(sample):
        return "mediawiki"
    if re.match(wet.OPENING, sample):
        return "wet"
    # Look past the first line, so that a broken or foreign one gets an error and not a change of format.
    if any(wikiextractor.OPENING.match(line.lstrip()) for line in sample.split("\n", 5)[:5]):
        return "wikiextractor"
    if name := detect_json(file) or ("csv" if is_named_as_table(file.path) else None):
        return name
    if markup := _markup(file, sample):
        raise UserError(
            f"{file.path}: this is {markup}, whose markup would be trained on. Extract its text first, or set "
            "format=book to read it as it is."
        )
    if _is_table(file, sample, options):
        return "csv"
    return "wikitext" if wikitext.is_wikitext(sample) else plain_text.detect_layout(sample)


def _cut(stored: OpenFile, options: ReadOptions) -> Iterator[Section]:
    layout = Layout(str(stored), "unreadable")
    try:
        name = options.format if options.format != "auto" else detect_columnar(stored)
        file = None if name and not FORMATS[name].cut else TextFile(stored, options.encoding)
        cut = file and FORMATS[name or detect_format(file, options)].cut
        doubt = file.doubt() if file else None
        for section in cut(file, options) if file and cut else tables.cut_columnar(stored, str(name), options):
            layout, is_fatal = section.layout, bool(section.faults) and not options.skip_bad
            section.doubt = doubt
            yield section
            if is_fatal:
                return
    except UserError as error:
        section = Section(layout, position=stored.size)
        section.fault(error, BROKEN_FILES)
        section.question = error if isinstance(error, UnclearError) else None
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
    documents = list(FORMATS[section.layout.format].parse(section)) if section.text or section.texts else []
    if section.faults and not options.skip_bad:
        raise UserError(f"{section.faults[0]} To leave bad input out instead, set skip_bad=true.")
    section.dropped[EMPTY] += documents.count([])
    return [_mend_letters(section, document) for document in documents if document]
