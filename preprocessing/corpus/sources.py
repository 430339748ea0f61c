"""Finding a corpus's sources and files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bertforge.files.archives import Unpacked
from bertforge.files.errors import UserError
from bertforge.files.text import check_encoding
from bertforge.preprocessing.readers.sections import ReadOptions
from bertforge.preprocessing.settings import CorpusSettings, SourceSettings

_USUAL_EXPANSION, _WORTH_MEASURING = 3.5, 1 << 23  # of an archive; its bytes
_PACKED = r"(\.(gz|bz2|xz|zst))?"
_NOTE = re.compile(
    r"(?i)((readme|licen[cs]e|copying|notice|citation|changelog)([._-][a-z]{2})?(\.(md|txt|rst|html|cff))?"
    rf"|sources\.md|index\.(txt|html?|json)|manifest\.json){_PACKED}"
)
_BOOKKEEPING = re.compile(
    rf"""(?ix)
    ( .*(md5|sha\d*|check)sums?(\.\w+)? | .*\.(md5|sha\d*|crc|sig|asc|idx|index|cdxj?|paths|torrent|lock)
    | (.*[._-])?multistream-index\d*\.txt(-p\d+p\d+)? | .*-rss\.xml
    | (dataset_infos?|dataset_dict|state|dumpstatus)\.json | _success | _(common_)?metadata | thumbs\.db | desktop\.ini
    ){_PACKED}"""
)
_MOST_NOTES = 3  # with one name


@dataclass(frozen=True)
class CorpusFile:
    path: Path
    index: int  # in the whole corpus
    source: int
    size: int
    text_size: int  # once unpacked, estimated
    options: ReadOptions
    version: str = ""  # changes when the file does: its time, or a store's ETag
    most_text: int | None = None  # in a sample, the characters after which the file's other sections are left


@dataclass(frozen=True)
class Corpus:
    described: str  # as the user named it
    source_names: list[str]
    weights: list[float] | None  # they sum to 1
    files: list[CorpusFile]  # by source, then by path
    passed_over: list[Path]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def text_size(self, source: int | None = None) -> int:
        return sum(file.text_size for file in self.files if source in (None, file.source))

    def no_text_error(self) -> UserError:
        return UserError(f"{self.described} holds no text: its documents are all empty. Check the files.")


def _files_under(folder: Path, own: set[Path]) -> Iterator[Path]:
    seen = set(own)
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in seen)
        yield from (Path(parent, name) for name in names if name[0] != ".")


def _companions(files: list[Path]) -> list[Path]:
    """The files that describe a corpus. Many files called notice or index, or mostly READMEs, are the corpus itself."""
    notes = {file: re.split(r"[._-]", file.name.lower())[0] for file in files if _NOTE.fullmatch(file.name)}
    counts = Counter(notes.values())
    most = dict.fromkeys(("readme", "license", "licence"), max(len(files) // 2, _MOST_NOTES))  # one in each data set
    few = [file for file, name in notes.items() if counts[name] <= most.get(name, _MOST_NOTES)]
    return few + [file for file in files if _BOOKKEEPING.fullmatch(file.name)]


def _find_files(setting: str, inputs: list[str], out: Path) -> tuple[list[Path], list[Path]]:
    """(files in sorted order, each once; their companions). Hidden files and `out` are not part of a folder."""
    files: set[Path] = set()
    companions: set[Path] = set()
    for given in inputs:
        path = Path(given).expanduser()
        matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
        if not matches:
            raise UserError(f"{setting}={given}: no such file or folder. Name the corpus's file, folder or glob.")
        found = [file for match in matches for file in (_files_under(match, {out}) if match.is_dir() else [match])]
        companions.update(file for file in _companions(found) if file != path)
        found = [file for file in found if file == path or file not in companions]
        if odd := next((file for file in found if not file.is_file()), None):
            raise UserError(f"{odd}: not a regular file (a pipe or a broken link?). Save the text to a file first.")
        if not any(file.stat().st_size for file in found):
            raise UserError(f"{setting}={given} is empty. Name a corpus that holds text.")
        files.update(found)
    unique = {file.resolve(): file for file in sorted(files, key=os.path.abspath)}
    return list(unique.values()), sorted(companions - files)


def _text_size(path: Path, size: int) -> int:
    with Unpacked(path) as unpacked:
        if not unpacked.is_compressed:
            return size
        is_measured = size >= _WORTH_MEASURING and unpacked.start(1 << 22)
        return int(size * (unpacked.size / unpacked.position if is_measured else _USUAL_EXPANSION))


def _sources(settings: CorpusSettings) -> dict[str, SourceSettings]:
    if settings.input and settings.sources:
        raise UserError("both input and sources are set. Move input to a source of its own: sources.NAME.input=...")
    if not (settings.input or settings.sources):
        raise UserError("input has no value. Set input=... (the corpus: a file, folder, glob or [list,of,them]).")
    unweighted = [name for name, source in settings.sources.items() if source.weight is None]
    if 0 < len(unweighted) < len(settings.sources):
        raise UserError(f"sources.{unweighted[0]}.weight has no value. Give every source a weight, or none.")
    return dict(sorted(settings.sources.items())) or {"input": SourceSettings(settings.input)}


def _options(source: SourceSettings, settings: CorpusSettings) -> ReadOptions:
    encoding, language = source.encoding or settings.encoding, source.language or getattr(settings, "language", "auto")
    if not (code := re.fullmatch(r"(auto|[a-z]{2,3})([_-]\w+)*", language.lower())):
        raise UserError(f"language={language} is not known. Use auto, or an ISO 639 code such as en, de or zh.")
    return ReadOptions(
        source.format or settings.format,
        encoding if encoding == "auto" else check_encoding(encoding),
        source.text_field or settings.text_field,
        code[1],
        settings.skip_bad,
        source.separator or settings.separator,
        source.header or settings.header,
        settings.clean,
    )


def find_corpus(settings: CorpusSettings, input_key: str = "input") -> Corpus:
    """`input_key` is what the command calls `input`."""
    sources, out = _sources(settings), Path(settings.out).expanduser().resolve()
    files: list[CorpusFile] = []
    passed_over, described = [], []
    owners: dict[Path, str] = {}
    for number, (name, source) in enumerate(sources.items()):
        setting, options = f"sources.{name}.input" if settings.sources else input_key, _options(source, settings)
        paths, companions = _find_files(setting, source.input, out)
        for path in paths:
            if owners.setdefault(path.resolve(), name) != name:
                raise UserError(f"{path} is in the sources {owners[path.resolve()]} and {name}. Leave it in one.")
            size, version = path.stat().st_size, str(path.stat().st_mtime_ns)
            path = path if settings.runner == "local" else path.absolute()  # other workers start elsewhere
            files.append(CorpusFile(path, len(files), number, size, _text_size(path, size), options, version))
        passed_over += companions
        described.append(f"{setting}={','.join(source.input)}")
    given = [source.weight for source in sources.values() if source.weight]
    weights = [weight / sum(given) for weight in given] if len(given) > 1 else None
    return Corpus(" ".join(described), list(sources), weights, files, passed_over)
