"""Finding a corpus's files, and dividing them into byte ranges that workers read independently."""

import dataclasses
import glob
import logging
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bertforge.files.errors import UserError
from bertforge.files.text import TextFile, is_compressed
from bertforge.preprocessing.readers.documents import Document
from bertforge.preprocessing.readers.formats import FORMATS, LONGEST_BOUNDARY, detect_format
from bertforge.preprocessing.settings import CorpusSettings

log = logging.getLogger(__name__)

_SMALLEST_ITEM, _LARGEST_ITEM = 1 << 20, 1 << 25  # bytes
_SEEKABLE_ENCODINGS = re.compile(r"utf-8|ascii|cp125\d|iso8859-\d+")  # a 0x0A byte is always a line end


@dataclass(frozen=True)
class Span:
    """The documents of a file that start between two byte offsets."""

    path: Path
    file_index: int
    start: int
    stop: int


def _files_under(folder: Path, out: Path) -> Iterator[Path]:
    seen = {out}
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in seen)
        yield from (Path(parent, name) for name in names if name[0] != ".")


def find_files(settings: CorpusSettings) -> list[Path]:
    """The corpus's files in sorted order, each once. Hidden files and `out` are not part of a folder."""
    out = Path(settings.out).expanduser().resolve()
    files: set[Path] = set()
    for given in settings.input:
        path = Path(given).expanduser()
        matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
        if not matches:
            raise UserError(f"input={given}: no such file or folder. Name the corpus's file, folder or glob.")
        found = [file for match in matches for file in (_files_under(match, out) if match.is_dir() else [match])]
        if odd := next((file for file in found if not file.is_file()), None):
            raise UserError(f"{odd}: not a regular file (a pipe or a broken link?). Save the text to a file first.")
        if not any(file.stat().st_size for file in found):
            raise UserError(f"input={given} is empty. Name a corpus that holds text.")
        files.update(found)
    return list({file.resolve(): file for file in sorted(files, key=os.path.abspath)}.values())


def divide(files: Sequence[Path], workers: int) -> list[list[Span]]:
    """Work items of about equal size, in corpus order: large files are cut and small ones grouped."""
    sizes = [file.stat().st_size for file in files]
    item_bytes = min(max(sum(sizes) // (2 * workers) + 1, _SMALLEST_ITEM), _LARGEST_ITEM)
    items: list[list[Span]] = []
    room = 0
    for index, (file, size) in enumerate(zip(files, sizes, strict=True)):
        step = size if size > item_bytes and is_compressed(file) else item_bytes
        for start in range(0, size, step):
            if room <= 0:
                items.append([])
                room = item_bytes
            items[-1].append(Span(file, index, start, min(start + step, size)))
            room -= min(step, size - start)
    return items


def _own_part(file: TextFile, span: Span, boundary: bytes | None) -> TextFile | None:
    if span.start == 0 and span.stop == file.path.stat().st_size:
        return file
    if boundary is None or not _SEEKABLE_ENCODINGS.fullmatch(file.encoding) or is_compressed(file.path):
        return file if span.start == 0 else None
    with file.path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as content:
        pattern = re.compile(boundary)
        first = pattern.search(content, span.start, span.stop + LONGEST_BOUNDARY)
        if span.start and not first:
            return None  # all of it belongs to a document that started earlier
        start = first.end() if span.start and first else 0
        last = pattern.search(content, span.stop)
        return dataclasses.replace(file, start=start, stop=last.end() if last else len(content))


def read_span(span: Span, settings: CorpusSettings, kinds: Counter[str]) -> Iterator[Document]:
    """The span's documents. Counts each file's format and encoding into `kinds`."""
    file = TextFile.open(span.path, settings.encoding)
    name = detect_format(file) if settings.format == "auto" else settings.format
    if span.start == 0:
        kinds[f"format={name} encoding={file.encoding}"] += 1
    if part := _own_part(file, span, FORMATS[name].boundary):
        yield from FORMATS[name].read(part, settings.text_field)


def report_kinds(kinds: Counter[str]) -> None:
    for kind, count in sorted(kinds.items()):
        log.info("read %d file%s as %s", count, "" if count == 1 else "s", kind)


def no_text_error(settings: CorpusSettings) -> UserError:
    return UserError(f"input={','.join(settings.input)} holds no text: its documents are all empty. Check the files.")
