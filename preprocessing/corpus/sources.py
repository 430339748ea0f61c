"""Finding a corpus's sources and files."""

import re
from dataclasses import dataclass
from pathlib import Path

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.finding import find_files
from bertforge.files.stores import Location
from bertforge.files.text import check_encoding
from bertforge.preprocessing.corpus.text_sizes import text_sizes
from bertforge.preprocessing.readers.sections import ReadOptions
from bertforge.preprocessing.settings import CorpusSettings, SourceSettings


@dataclass(frozen=True)
class CorpusFile:
    path: Location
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
    passed_over: list[Location]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def text_size(self, source: int | None = None) -> int:
        return sum(file.text_size for file in self.files if source in (None, file.source))

    def no_text_error(self) -> UserError:
        return UserError(f"{self.described} holds no text: its documents are all empty. Check the files.")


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
    sources, out = _sources(settings), stores.locate(settings.out, "out")
    files: list[CorpusFile] = []
    passed_over, described = [], []
    owners: dict[Location, str] = {}
    for number, (name, source) in enumerate(sources.items()):
        setting, options = f"sources.{name}.input" if settings.sources else input_key, _options(source, settings)
        paths, companions = find_files(setting, source.input, own=[out])
        for path, text_size in zip(paths, text_sizes(paths), strict=True):
            if (owner := owners.setdefault(stores.canonical(path), name)) != name:
                raise UserError(f"{path} is in the sources {owner} and {name}. Leave it in one.")
            if isinstance(path, Path):
                version = str(path.stat().st_mtime_ns)
                path = path if settings.runner == "local" else path.absolute()  # other workers start elsewhere
            else:
                version = path.version
            files.append(CorpusFile(path, len(files), number, stores.size_of(path), text_size, options, version))
        passed_over += companions
        described.append(f"{setting}={','.join(source.input)}")
    given = [source.weight for source in sources.values() if source.weight]
    weights = [weight / sum(given) for weight in given] if len(given) > 1 else None
    return Corpus(" ".join(described), list(sources), weights, files, passed_over)
