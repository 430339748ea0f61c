"""Opening a table in whichever format it has."""

from bertforge.files.archives import Readable
from bertforge.files.tables import delimited
from bertforge.files.tables.columnar import detect_columnar, read_columnar
from bertforge.files.tables.json_records import detect_json, read_json_document, read_json_lines
from bertforge.files.tables.records import Table, TableOptions
from bertforge.files.text import TextFile


def is_named_as_table(path: Readable) -> bool:
    return bool({".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes})


def is_table(path: Readable, encoding: str = "auto") -> bool:
    """As opposed to plain text, which a CSV file can be told from only by its name."""
    return bool(is_named_as_table(path) or detect_columnar(path) or detect_json(TextFile(path, encoding)))


def text_table(file: TextFile, name: str | None, options: TableOptions) -> Table:
    """`name` is jsonl or json; anything else is a file with separators."""
    table = Table(file.path, name or "", file, part=options.part)
    if name == "jsonl":
        table.records = read_json_lines(file)
    elif name == "json":
        table.records = read_json_document(table, file, options)
    else:
        dialect = delimited.sniff(file, options)
        table.format, table.separator = "tsv" if dialect.separator == "\t" else "csv", dialect.separator
        table.records = delimited.read_delimited(table, file, dialect)
    return table


def open_table(path: Readable, options: TableOptions) -> Table:
    if name := detect_columnar(path):
        table = Table(path, name)
        table.records = read_columnar(table, path)
        return table
    file = TextFile(path, options.encoding)
    return text_table(file, detect_json(file), options)
