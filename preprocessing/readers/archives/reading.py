"""An archive as sections. Its small members are put together unread, so that the workers share them."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from types import SimpleNamespace

from bertforge.files import finding
from bertforge.files.archives import OpenFile, first_bytes, is_compressed
from bertforge.files.errors import UserError
from bertforge.preprocessing.readers import sections
from bertforge.preprocessing.readers.archives import companions
from bertforge.preprocessing.readers.archives.members import Member, archive_kind, place_of, tar_members, zip_members
from bertforge.preprocessing.readers.sections import Layout, Packed, ReadOptions, Section

KINDS = {"zip": zip_members, "tar": tar_members}
DEEPEST = 4  # archives, one inside another
HIDDEN, LINKS = "hidden files in archives", "links, devices and sparse files in archives"
COMPANIONS, SUPPLEMENTS = "index, checksum or README files in archives", "supplements in PubMed Central's packages"
EMPTY, STYLES = "empty files", "style sheets and scripts in archives"
_HIDDEN = re.compile(r"(?:^|/)(?:\.|__MACOSX/)")
_PACKAGE = re.compile(r"(?:^|/)PMC\d+\.(?:tar\.gz|tgz|tar|zip)$")
_MEMBER_COST = 100  # bytes that a member counts for, however small
_MOST_NOTES_HELD = 1 << 25  # bytes


def _why_passed_over(member: Member, archive: OpenFile, options: ReadOptions) -> str | None:
    name = member.name.rpartition("/")[2]
    if _HIDDEN.search(member.name):
        return HIDDEN
    if not member.read:
        return LINKS
    if finding.BOOKKEEPING.fullmatch(name):
        return COMPANIONS
    if companions.NOT_TEXT.search(name):
        return sections.BINARY_FILES
    if not name.endswith(".nxml") and _PACKAGE.search(str(archive).replace(", member ", "/")):
        return SUPPLEMENTS
    if options.format == "auto" and companions.STYLE_OR_SCRIPT.search(name):
        return STYLES
    return None if member.size else EMPTY


def _small_content(file: OpenFile, size: int) -> bytes | None:
    """Unpacked. None if it is large, or an archive."""
    most = sections.SECTION_CHARACTERS
    if size > most:
        return None
    content = file.whole(most)
    if content is not None and (is_compressed(content) or file.suffixes[-1:] == [".zst"]):
        content = first_bytes(file, most + 1, is_strict=True)
    return (
        None if content is None or len(content) > most or is_compressed(content) or archive_kind(content) else content
    )


class ArchiveCutter:
    def __init__(self, file: OpenFile, kind: str, options: ReadOptions, cut: Callable[..., Iterator[Section]]) -> None:
        """`cut` makes the sections of a member that is no archive."""
        self._file, self._kind, self._options, self._cut = file, kind, options, cut
        self._section, self._size = Section(Layout(str(file), kind)), 0
        self._notes: list[Packed] = []  # whether they are part of the corpus is known only at the end
        self._notes_size = self._count = 0

    def _finished(self) -> Section:
        section = self._section
        self._section, self._size = Section(section.layout, position=section.position), 0
        return section

    def _add(self, packed: Packed) -> Iterator[Section]:
        self._section.packed.append(packed)
        return self._grown(len(packed.content))

    def _grown(self, size: int) -> Iterator[Section]:
        self._size += size + _MEMBER_COST
        if self._size >= sections.SECTION_CHARACTERS:
            yield self._finished()

    def _member(self, file: OpenFile, member: Member, outer: list[str]) -> Iterator[Section]:
        name = "/".join([*outer, member.name])
        if (content := _small_content(file, member.size)) is not None:
            packed = Packed(name, content, note=str(file))
            if self._notes_size < _MOST_NOTES_HELD and finding.NOTE.fullmatch(member.name.rpartition("/")[2]):
                self._notes.append(packed)
                self._notes_size += len(content) + _MEMBER_COST
            else:
                yield from self._add(packed)
        elif kind := archive_kind(first_bytes(file, 512)):
            if len(outer) + 1 == DEEPEST:
                raise UserError(f"{file}: archives are nested over {DEEPEST} deep. Unpack the outer ones first.")
            yield from self._archive(file, kind, [*outer, member.name])
        else:
            for inner in self._cut(file, self._options):
                inner.member, self._section.inner = name, inner
                self._section.position = self._file.position
                yield self._finished()

    def _archive(self, archive: OpenFile, kind: str, outer: list[str]) -> Iterator[Section]:
        archive.is_read_once = kind == "tar"
        for member in KINDS[kind](archive):
            self._count += 1
            self._section.position = self._file.position
            if reason := _why_passed_over(member, archive, self._options):
                self._section.leave_out(reason, "/".join([*outer, member.name]))
                yield from self._grown(0)
                continue
            with closing(archive.member(place_of(archive, member.name), SimpleNamespace(read=member.read))) as file:
                try:
                    yield from self._member(file, member, outer)
                except UserError as error:
                    self._section.broken(error, is_member=True)
                    yield self._finished()
            if self._file.has_overgrown or archive.fault or (file.fault and kind == "tar"):
                return  # nothing after it can be found

    def sections(self) -> Iterator[Section]:
        try:
            yield from self._archive(self._file, self._kind, [])
        except UserError as error:
            self._section.broken(error)
        names = [note.name.rpartition("/")[2] for note in self._notes]
        for note, is_companion in zip(self._notes, finding.are_companions(names, self._count), strict=True):
            if is_companion:
                self._section.leave_out(COMPANIONS, note.name)
            else:
                yield from self._add(note)
        yield self._finished()
