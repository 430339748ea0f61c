"""One JSON object a line, with the document in one field. WikiExtractor's --json output is such a file."""

import json
import re
from collections.abc import Iterator
from typing import Any

from bertforge.files.text import TextFile
from bertforge.preprocessing.readers.documents import Document, cut_documents

LONGEST_RECORD = 1 << 26  # characters
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def _text_of(record: Any, field: str) -> str:
    if not isinstance(record, dict):
        raise ValueError(f'expected an object such as {{"{field}": "..."}}. Mend or remove the line.')
    name = field if field in record else next((name for name in record if name.strip().lower() == field.lower()), None)
    if name is None:
        found = ", ".join(json.dumps(name[:40]) for name in list(record)[:10]) or "none"
        texts = {name: len(value) for name, value in record.items() if isinstance(value, str)}
        remedy = f"Set text_field={max(texts, key=texts.__getitem__)[:40]}." if texts else "Mend or remove the line."
        raise ValueError(f'no "{field}" field (found {found}). {remedy}')
    text = record[name]
    if text is not None and not isinstance(text, str):
        raise ValueError(f'"{name}" is not a string. Mend the line, or set text_field to the field with the text.')
    return text or ""


def read_json_lines(file: TextFile, field: str) -> Iterator[Document]:
    for index, line in file.lines(LONGEST_RECORD):
        if len(line) == LONGEST_RECORD:
            raise file.error(index, f"the record is over the limit of {LONGEST_RECORD:,} characters. Split it.")
        if not line.strip():
            continue
        try:
            text = _text_of(json.loads(line, strict=False), field)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})"
            raise file.error(index, f"{cause}. Each line must be one whole object: mend or remove it.") from None
        except RecursionError:
            raise file.error(index, "the record is nested too deeply. Remove the line.") from None
        except ValueError as error:
            raise file.error(index, str(error)) from None
        if not text.isascii():
            text = _LONE_SURROGATE.sub("", text)  # half an emoji, left by a crawler's truncation
        yield from cut_documents(text.splitlines())
