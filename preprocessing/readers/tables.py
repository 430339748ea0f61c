"""Formats with one document a record: JSON lines, JSON, CSV and TSV, Parquet and Arrow."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from bertforge.files.archives import OpenFile
from bertforge.files.errors import UserError
from bertforge.files.tables import records
from bertforge.files.tables.columnar import read_columnar
from bertforge.files.tables.formats import text_table
from bertforge.files.tables.json_records import parse_json_line
from bertforge.files.tables.records import Record, Table
from bertforge.files.text import TextFile
from bertforge.preprocessing.readers import cleaning, gutenberg, plain_text, sections
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.fields import choose_field
from bertforge.preprocessing.readers.sections import Layout, ReadOptions, Section, cut_text

_SAMPLE_RECORDS, _ROWS_READ_WHOLE = 100, 1000
_WIKIEXTRACTOR_FIELDS = {"id", "url", "title", "text"}
_ID_NAMES = ("id", "_id", "doc_id", "document_id", "docid", "uuid", "pmcid", "pmid")
_URL_NAMES = ("url", "uri", "metadata.url", "meta.url")


@dataclasses.dataclass(frozen=True)
class _Details:
    fields: list[str]
    escaped: bool
    wikitext: bool
    id_field: str  # empty if there is none
    url_field: str


def _first_records(table: Table) -> list[Record]:
    """They stay in the table, and so does damage that comes to light among them."""

    def again(first: list[Record], damage: UserError) -> Iterator[Record]:
        yield from first
        raise damage

    first, size = list[Record](), 0
    try:
        for record in itertools.islice(table.records, _SAMPLE_RECORDS):
            first.append(record)
            if (size := size + len(str(record.fields))) > sections.SECTION_CHARACTERS:
                break
        table.records = itertools.chain(first, table.records)
    except UserError as damage:
        table.records = again(first, damage)
    return first


def _field_among(names: tuple[str, ...], sample: list[dict[str, Any]]) -> str:
    """The first of the names that a record has, as it spells it."""
    fields = {name: value for one in sample for name, value in one.items()}
    found = (name for name in names if records.value_of(fields, name) is not records.MISSING)
    return next((records.find_name(fields, name) or name for name in found), "")


def _name_in(fields: dict[str, Any], field: str) -> str:
    value = records.value_of(fields, field) if "." in field else fields.get(field)
    return value.strip() if type(value) is str else str(value) if type(value) is int else ""


def _layout(table: Table, options: ReadOptions) -> Layout:
    sample = [record.fields for record in _first_records(table) if not record.problem]
    id_field, url_field = _field_among(_ID_NAMES, sample), _field_among(_URL_NAMES, sample)
    if table.unit == "row":  # a column of numbers is there only as the id
        sample = [{name: one for name, one in fields.items() if not isinstance(one, int)} for fields in sample]
    name = choose_field(sample, table.path) if options.text_field == "auto" else options.text_field

    def is_found(field: str) -> bool:
        return any(records.value_of(fields, field) is not records.MISSING for fields in sample)

    def within_record(field: str) -> str:
        """A user may name a field from the top of a JSON document."""
        part = next((part for part in table.parts if f".{part}." in f".{field}."), None)
        return field if is_found(field) or not part else field.partition(part)[2].lstrip(".") or "text"

    fields = [name] if is_found(name) else list(map(within_record, name.split("+")))
    texts = [records.as_text(records.value_of(one, fields[-1])) or "" for one in sample]
    escaped = options.clean.escapes or cleaning.stores_line_breaks(texts)
    details = _Details(fields, escaped, sum(" @-@ " in text for text in texts) > 1, id_field, url_field)
    return Layout(str(table.path), table.format, table.file.encoding if table.file else None, name, details)


def _text_of(record: Record, names: list[str]) -> str:
    """Raises a ValueError that says what is wrong."""
    fields, texts = record.sound().fields, []
    for name in names:
        if (value := records.value_of(fields, name)) is records.MISSING:
            continue
        if (text := records.as_text(value)) is None:
            inner = next(iter(records.prose_sizes([value], name).most_common(1)), ["NAME"])[0]
            raise ValueError(f'"{name}" is not a string. Mend the record, or set text_field={inner[:60]}.')
        texts.append(text)
    if not texts:
        sizes = records.prose_sizes([fields]) or {key: len(one) for key, one in fields.items() if isinstance(one, str)}
        remedy = f"Set text_field={max(sizes, key=sizes.__getitem__)[:60]}." if sizes else "Mend or remove the record."
        raise ValueError(f"no {records.listed(names)} field (found {records.listed(fields)}). {remedy}")
    return "\n".join(texts)


def _add_texts(section: Section, table: Table) -> bool:
    """Fills the section, and returns whether records may be left."""
    details, size = section.layout.details, 0
    names = details.fields
    may_be_articles = table.format.startswith("json") and names == ["text"]

    def sound_records() -> Iterator[dict[str, Any]]:
        nonlocal size
        for record in table.records:
            try:
                text, fields = _text_of(record, names), record.fields
            except ValueError as error:
                section.fault(f"{table.place(record.number)}: {error}", id=section.id_at(record.number, table.unit))
                section.unread[sections.BROKEN_RECORDS] += records.prose_sizes([record.fields]).total()
                text = ""
            else:
                section.texts.append(whole := records.whole_characters(text))
                if len(whole) < len(text):
                    section.dropped["halves of emoji"] += len(text) - len(whole)
                is_article = may_be_articles and fields.keys() >= _WIKIEXTRACTOR_FIELDS
                section.titles.append(str(fields["title"]) if is_article else None)
                section.names.append((_name_in(fields, details.id_field), _name_in(fields, details.url_field)))
                section.numbers.append(record.number)
                for name in names:
                    fields.pop(name, None)
                yield fields
            if (size := size + len(text) + 10) >= sections.SECTION_CHARACTERS:
                return

    section.unread.update(records.prose_sizes(sound_records()))
    return size >= sections.SECTION_CHARACTERS


def _cut_table(table: Table, options: ReadOptions) -> Iterator[Section]:
    layout, goes_on, done = _layout(table, options), True, 0
    while goes_on:
        section = Section(layout)
        try:
            goes_on = _add_texts(section, table)
        except UserError as error:
            section.fault(error, sections.BROKEN_FILES)
            goes_on = False
        if table.format == "json":  # whose records may share a line
            section.numbers = list(range(done + 1, (done := done + len(section.texts)) + 1))
        section.position = table.position
        if not goes_on:
            section.dropped += table.left_out
            section.unread += table.unread
        yield section


def cut_text_table(name: str, file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return _cut_table(text_table(file, name, options.table), options)


def _is_text_or_id(column: Any) -> bool:
    return "string" in str(column.type) or (
        column.name.lower() in _ID_NAMES and str(column.type).startswith(("int", "uint"))
    )


def _only_named_columns(table: Table, file: OpenFile, options: ReadOptions) -> None:
    """Of a long Parquet file. How much prose the other columns hold is judged by the first rows."""
    first = [record.fields for record in _first_records(table)]
    named = {records.plain_name(name.partition(".")[0]) for name in (*options.table.names, *_ID_NAMES, *_URL_NAMES)}
    named |= set(map(records.plain_name, options.table.names))
    is_found = any(records.value_of(one, name) is not records.MISSING for one in first for name in options.table.names)
    if table.rows > _ROWS_READ_WHOLE and is_found:
        others = (
            {name: one for name, one in fields.items() if records.plain_name(name) not in named} for fields in first
        )
        sizes = records.prose_sizes(others)
        table.unread += Counter({name: size * table.rows // len(first) for name, size in sizes.items()})
        table.records = read_columnar(
            table, file, lambda one: records.plain_name(one.name) in named and _is_text_or_id(one)
        )


def cut_columnar(name: str, file: OpenFile, options: ReadOptions) -> Iterator[Section]:
    table = Table(file, name)
    table.records = read_columnar(table, file, _is_text_or_id)
    if name == "parquet" and options.text_field != "auto":
        _only_named_columns(table, file, options)
    return _cut_table(table, options)


def parse_cells(section: Section) -> Iterator[Document]:
    details = section.layout.details
    read = tuple(f"{records.plain_name(name)}." for name in details.fields)
    for name in [name for name in section.unread if f"{records.plain_name(name)}.".startswith(read)]:
        del section.unread[name]  # it was read, under another spelling or inside a list
    unit = {"parquet": "row", "arrow": "row", "json": "record"}.get(section.layout.format, "line")
    for text, title, (id, url), number in zip(
        section.texts, section.titles, section.names, section.numbers, strict=True
    ):
        id = id or section.id_at(number, unit)
        if details.escaped:
            text = section.change("escapes", cleaning.restore_escapes, text)
        if title is not None:
            text = section.change("wiki", partial(cleaning.tidy_extracted, title), text)
        elif details.wikitext:
            text = section.change("wiki", cleaning.tidy_wikitext, text)
        if "PROJECT GUTENBERG" in text and gutenberg.has_start_mark(text):
            text = section.change("gutenberg", gutenberg.BookFilter(), "\n".join(text.splitlines()))
            yield from plain_text.book_documents(section, text, is_wrapped=True, id=id, url=url)
        else:
            yield from cut_documents(text.splitlines(), id=id, url=url)


def _json_lines(section: Section, file: TextFile | None = None) -> Table:
    lines = enumerate(section.text.split("\n"), section.first_line)
    parsed = (parse_json_line(number, line) for number, line in lines if line.strip())
    return Table(section.layout.path, "jsonl", file, parsed)


def cut_json_lines(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    """The lines stay unparsed, as the workers can share that."""
    layout = None
    for section in cut_text(file, Layout(str(file.path), "jsonl", file.encoding), "\n"):
        if not layout and section.text.strip():
            layout = _layout(_json_lines(section, file), options)
        section.layout = layout or section.layout
        yield section


def parse_json_lines(section: Section) -> Iterator[Document]:
    table = _json_lines(section)
    while _add_texts(section, table):
        pass
    section.text = ""
    return parse_cells(section)
