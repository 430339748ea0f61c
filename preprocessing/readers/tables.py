"""Formats with one document a record: JSON lines, JSON, CSV and TSV, Parquet and Arrow."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertforge.files.errors import UserError
from bertforge.files.tables import delimited, records
from bertforge.files.tables.columnar import read_columnar
from bertforge.files.tables.json_records import parse_json_line, read_json_document
from bertforge.files.tables.records import Record, Table
from bertforge.files.text import TextFile
from bertforge.preprocessing.readers import gutenberg, plain_text, sections, wikiextractor, wikitext
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import Layout, ReadOptions, Section, cut_text

_SAMPLE_RECORDS = 100
_ESCAPE = re.compile(r"""\\([nrt'"\\]|x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4})""")


@dataclass(frozen=True)
class _Quirks:
    escaped: bool  # line breaks are stored as a backslash and an n
    wikitext: bool


def _choose_field(sample: list[dict[str, Any]], path: Path) -> str:
    names = dict.fromkeys(name for fields in sample for name in fields)
    if not sample or records.find_name(names, "text"):
        return records.find_name(names, "text") or "text"
    sizes = records.prose_sizes(sample)
    largest, second, *_ = [*sizes.values(), 0, 0]
    if largest > 2 * second:
        return next(iter(sizes))
    if len(usual := [name for wanted in records.TEXT_NAMES if (name := records.find_name(names, wanted))]) == 1:
        return usual[0]
    raise UserError(
        f"{path}: it is unclear which field holds the text (found {records.listed(names)}). "
        f"Set text_field={next(iter(sizes), 'NAME')[:40]}, or another."
    )


def _layout(table: Table, options: ReadOptions) -> tuple[Layout, list[Record]]:
    """Also returns the records that it has looked at."""
    first, size = [], 0
    for record in itertools.islice(table.records, _SAMPLE_RECORDS):
        first.append(record)
        if (size := size + len(str(record.fields))) > sections.SECTION_CHARACTERS:
            break
    sample = [record.fields for record in first if not record.problem]
    name = _choose_field(sample, table.path) if options.text_field == "auto" else options.text_field
    texts = [records.as_text(records.value_of(fields, name)) or "" for fields in sample]
    escaped = not any("\n" in text for text in texts) and sum("\\n" in text for text in texts) > max(len(texts) / 2, 2)
    quirks = _Quirks(escaped, sum(" @-@ " in text for text in texts) > 1)
    return Layout(table.path, table.format, table.encoding, name, quirks), first


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "r": "", "t": " "}.get(code, code)


def _text_of(record: Record, layout: Layout) -> str:
    """Raises a ValueError that says what is wrong."""
    name, fields = layout.text_field or "", record.sound().fields
    if (value := records.value_of(fields, name)) is records.MISSING:
        texts = {name: len(value) for name, value in fields.items() if isinstance(value, str)}
        remedy = f"Set text_field={max(texts, key=texts.__getitem__)[:40]}." if texts else "Mend or remove the record."
        raise ValueError(f'no "{name}" field (found {records.listed(fields)}). {remedy}')
    if (text := "" if value is None else records.as_text(value)) is None:
        raise ValueError(f'"{name}" is not a string. Mend the record, or set text_field to the field with the text.')
    if layout.details.escaped:
        text = _ESCAPE.sub(_unescape, text)
    if layout.format == "jsonl" and fields.keys() >= wikiextractor.JSON_FIELDS and name == "text":
        return "\n".join(itertools.chain.from_iterable(wikiextractor.article(str(fields["title"]), text)))
    return wikitext.tidy(text) if layout.details.wikitext else text


def _documents(text: str) -> Iterator[Document]:
    if "PROJECT GUTENBERG" in text and gutenberg.START.search(text):
        return plain_text.book_documents(gutenberg.BookFilter()("\n".join(text.splitlines())), is_wrapped=True)
    return cut_documents(text.splitlines())


def _add_texts(section: Section, table: Table, source: Iterable[Record]) -> bool:
    """Fills the section, and returns whether records may be left."""
    size = 0
    for record in source:
        try:
            section.texts.append(_text_of(record, section.layout))
            size += len(section.texts[-1])
        except ValueError as error:
            section.fault(f"{table.place(record.number)}: {error}")
        section.position, size = record.position, size + 10
        if size >= sections.SECTION_CHARACTERS:
            return True
    return False


def _cut_records(table: Table, layout: Layout, source: Iterator[Record]) -> Iterator[Section]:
    goes_on = True
    while goes_on:
        section = Section(layout)
        try:
            goes_on = _add_texts(section, table, source)
        except UserError as error:
            section.fault(error, sections.BROKEN_FILES)
            goes_on = False
        yield section


def _cut_table(table: Table, options: ReadOptions) -> Iterator[Section]:
    layout, first = _layout(table, options)
    return _cut_records(table, layout, itertools.chain(first, table.records))


def cut_json(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return _cut_table(Table(file.path, "json", file.encoding, read_json_document(file)), options)


def cut_delimited(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    dialect = delimited.sniff(file, [options.text_field])
    return _cut_table(Table(file.path, dialect.format, file.encoding, delimited.read_delimited(file, dialect)), options)


def cut_columnar(path: Path, name: str, options: ReadOptions) -> Iterator[Section]:
    table = Table(path, name, None, read_columnar(path, scratch=options.scratch))
    layout, _ = _layout(table, options)
    return _cut_records(table, layout, read_columnar(path, layout.text_field, options.scratch))


def parse_cells(section: Section) -> Iterator[Document]:
    return itertools.chain.from_iterable(map(_documents, section.texts))


def _json_lines(section: Section) -> Iterator[Record]:
    lines = enumerate(section.text.split("\n"), section.first_line)
    return (parse_json_line(number, line) for number, line in lines if line.strip())


def cut_json_lines(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    """The lines stay unparsed, as the workers can share that."""
    layout = None
    for section in cut_text(file, Layout(file.path, "jsonl", file.encoding), "\n"):
        if not layout and section.text.strip():
            layout, _ = _layout(Table(file.path, "jsonl", file.encoding, _json_lines(section)), options)
        section.layout = layout or section.layout
        yield section


def parse_json_lines(section: Section) -> Iterator[Document]:
    table = Table(section.layout.path, "jsonl", section.layout.encoding, _json_lines(section))
    while _add_texts(section, table, table.records):
        pass
    return parse_cells(section)
