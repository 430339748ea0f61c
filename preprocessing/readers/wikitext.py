"""The WikiText data sets: ` = Title = ` opens an article, and punctuation stands apart."""

import re
from collections.abc import Iterator

from bertforge.files.text import TextFile
from bertforge.preprocessing.readers.cleaning import tidy_wikitext
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import Layout, ReadOptions, Section, cut_text

_TITLE = r" ?= [^=\n]{1,150} = *\n"


def is_wikitext(sample: str) -> bool:
    return bool(
        re.search(r" @(?<=\w @)[-,.]@ \w", sample) or (re.match(_TITLE, sample.lstrip("\n ")) and " . " in sample)
    )


def cut(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    return cut_text(file, Layout(str(file.path), "wikitext", file.encoding), rf"\n(?={_TITLE})", whole_records=False)


def parse(section: Section) -> Iterator[Document]:
    section.dropped["<unk> marks"] += section.text.count("<unk>") if section.clean.wiki else 0
    number = section.first_line
    for text in re.split(rf"(?m)^(?={_TITLE})", section.text):
        if text.strip():
            lines = section.change("wiki", tidy_wikitext, text).split("\n")
            id = (title[0].strip()[2:-2].strip() if (title := re.match(_TITLE, text)) else "") or section.id_at(number)
            yield from cut_documents(filter(None, map(str.strip, lines)), id=id)  # the spaces are the format's
        number += text.count("\n")
