"""The table of formats, and choosing one from a file's content."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bertforge.files.errors import UserError
from bertforge.files.text import TextFile
from bertforge.preprocessing.readers import plain_text
from bertforge.preprocessing.readers.documents import Document
from bertforge.preprocessing.readers.json_lines import read_json_lines
from bertforge.preprocessing.readers.wikiextractor import OPENING, read_wikiextractor


@dataclass(frozen=True)
class Format:
    read: Callable[[TextFile, str], Iterator[Document]]  # (file, text field)
    boundary: bytes | None  # a pattern that ends where a document starts, so that workers can share a file


LONGEST_BOUNDARY = 100  # bytes
FORMATS = {
    "wikiextractor": Format(lambda file, _: read_wikiextractor(file), rb"\n(?=<doc[ >])"),
    "jsonl": Format(read_json_lines, rb"\n"),
    "blocks": Format(lambda file, _: plain_text.read_blocks(file), rb"\n[ \t\r]{0,80}\n"),
    "lines": Format(lambda file, _: plain_text.read_lines(file), rb"\n"),
    "book": Format(lambda file, _: plain_text.read_book(file), None),
}

# Read as plain text, these would train the model on their markup.
_UNREAD = {
    r"(<\?xml[^>]*>\s*)?<mediawiki": "a MediaWiki dump. Run WikiExtractor on it first",
    r"(?i)<\?xml|<!doctype|<html": "XML or HTML. Extract its text first",
    r"WARC/\d": "a web archive. Convert it to JSON lines first",
    r'\[\s*(\{\s*"|"[^\n]*",)': "a JSON array. Write one object a line instead",
}


def detect_format(file: TextFile) -> str:
    sample = file.head(plain_text.SAMPLE_CHARACTERS).lstrip()
    suffixes = {suffix.lower() for suffix in file.path.suffixes}
    unread = [kind for pattern, kind in _UNREAD.items() if re.match(pattern, sample)]
    if suffixes & {".csv", ".tsv"}:
        unread.append("a table. Convert it to JSON lines first")
    if unread:
        raise UserError(f"{file.path}: this is {unread[0]}, or set format=blocks if it really is plain text.")
    # Look past the first line, so that a broken or foreign one gets an error and not a change of format.
    first_lines = [line.lstrip() for line in sample.split("\n", 5)[:5]]
    if any(OPENING.match(line) for line in first_lines):
        return "wikiextractor"
    records = sum(bool(re.match(r"""\{\s*["']""", line)) for line in first_lines)
    if suffixes & {".jsonl", ".ndjson", ".json"} or records >= 2 or re.match(r'\{\s*"', sample):
        return "jsonl"
    return plain_text.detect_layout(sample)
