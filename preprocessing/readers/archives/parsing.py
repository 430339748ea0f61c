"""Parsing an archive's section: each member in its own format, with all their counts summed."""

import io
from collections.abc import Callable, Iterator

from bertforge.files.archives import OpenFile
from bertforge.files.tables.records import visible_length
from bertforge.preprocessing.readers.documents import Document
from bertforge.preprocessing.readers.fields import check_guessed_field
from bertforge.preprocessing.readers.sections import FAULTS_KEPT, Packed, ReadOptions, Section

_LENIENCE = 10  # for a section of a large member, which may be unlike the others


def _add_counts(section: Section, inner: Section) -> None:
    section.texts += [inner.text, *inner.texts]
    section.faults += inner.faults[: FAULTS_KEPT - len(section.faults)]
    section.left_out += inner.left_out
    for name in ("dropped", "unread", "changed"):
        if counts := getattr(inner, name):
            getattr(section, name).update(counts)
    if inner.doubt and not section.doubt:
        section.doubt = f"has a member, {inner.member}, that {inner.doubt}"


def parse_members(
    section: Section,
    options: ReadOptions,
    cut: Callable[[OpenFile, ReadOptions], Iterator[Section]],
    parse: Callable[[Section, ReadOptions], list[Document]],
) -> list[Document]:
    def sections_of(member: Packed) -> Iterator[Section]:
        file = OpenFile(member.note, io.BytesIO(member.content))
        file.suffixes = [suffix for suffix in file.suffixes if suffix != ".zst"]  # it has been unpacked
        for inner in cut(file, options):
            inner.member = member.name
            yield inner

    documents: list[Document] = []
    small = (inner for member in section.packed for inner in sections_of(member))
    for inners, lenience in ((small, 1), ([section.inner] if section.inner else [], _LENIENCE)):
        for inner in inners:
            documents += parse(inner, options)
            if inner.layout.text_field and options.text_field == "auto":
                read = sum(map(visible_length, inner.texts))
                check_guessed_field(inner.layout.path, inner.layout.text_field, read, inner.unread, lenience)
            _add_counts(section, inner)
            if inner.is_first and inner.layout.format not in ("unreadable", "none"):
                section.members[str(inner.layout)] += 1
    return documents
