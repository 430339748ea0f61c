"""A `preprocess` job: what it was asked for, and what its finished stages have left in scratch."""

import hashlib
import json
import secrets
from dataclasses import asdict, dataclass, field, fields, replace
from importlib import metadata
from typing import Any

from bertforge.files import stores
from bertforge.files.checksums import checked_source
from bertforge.files.errors import UserError
from bertforge.files.stores import Location
from bertforge.preprocessing.corpus.reading_keys import check_reading_keys
from bertforge.preprocessing.corpus.sample import sample_of
from bertforge.preprocessing.corpus.sources import Corpus, find_corpus
from bertforge.preprocessing.dedup_settings import check_near
from bertforge.preprocessing.execution import journal
from bertforge.preprocessing.execution.journal import Journal
from bertforge.preprocessing.execution.scratch import Scratch
from bertforge.preprocessing.filters.base import Filter
from bertforge.preprocessing.filters.chain import chosen_filters
from bertforge.preprocessing.filters.exclude import exclusion_filters
from bertforge.preprocessing.readers.documents import CHAPTER
from bertforge.preprocessing.settings import CorpusSettings, PreprocessSettings
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

_CHAPTER_A_TOKEN = 12  # characters: in English, a document then makes about three rows
# How the files are read, the tokenizer and the filters show in fingerprints of their own.
_NOT_CONTENT = {one.name for one in fields(CorpusSettings)} | {"tokenizer", "check_disk", "exclude", "exclude_ngram"}


@dataclass(frozen=True)
class Request:
    """The keys, checked, and what they name."""

    settings: PreprocessSettings
    out: Location
    corpus: Corpus | None  # None if the documents come from the user's own pipeline
    tokenizer: Tokenizer
    filters: list[Filter]

    def content(self, seq_len: int) -> dict[str, Any]:
        """What decides the rows. A feature that is not used leaves no trace, so released manifests still match."""
        content = {name: value for name, value in asdict(self.settings).items() if name not in _NOT_CONTENT}
        content["seq_len"] = seq_len
        if self.settings.dedup != "near":
            del content["near"]
        if self.settings.sample_mb is None:
            del content["sample_mb"]
        if self.filters:
            content["filters"] = json.loads(json.dumps([[one.name, one.settings] for one in self.filters]))
        if self.corpus and self.corpus.weights:
            content["weights"] = dict(zip(self.corpus.source_names, self.corpus.weights, strict=True))
        return content

    def identity(self) -> str:
        """Equal for two starts of a job only if the second can use the first's temporary files."""
        if not self.corpus:
            return secrets.token_hex(32)
        files = [
            (str(stores.canonical(file.path)), file.source, file.size, file.version, str(file.options))
            for file in self.corpus.files
        ]
        content = [self.content(seq_len) for seq_len in self.settings.seq_len]
        parts = [files, content, self.tokenizer.fingerprint, metadata.version("bertforge"), journal.FORMAT_VERSION]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _with_long_chapters(corpus: Corpus, seq_len: int) -> Corpus:
    """No row spans two documents, so a book that is cut at the usual length would give no long rows."""
    chapter = max(CHAPTER, _CHAPTER_A_TOKEN * seq_len)
    files = [replace(file, options=replace(file.options, chapter=chapter)) for file in corpus.files]
    return replace(corpus, files=files)


def checked_request(settings: PreprocessSettings, has_files: bool = True) -> Request:
    if len(set(settings.seq_len)) < len(settings.seq_len):
        raise UserError(f"seq_len={settings.seq_len} names a length twice. Give each once.")
    check_near(settings.dedup, settings.near)
    filters = [*chosen_filters(settings), *exclusion_filters(settings)]
    corpus = find_corpus(settings) if has_files else None
    if corpus:
        check_reading_keys(corpus)
    if corpus and settings.sample_mb:
        corpus = sample_of(corpus, settings.sample_mb)
    tokenizer = load_tokenizer(checked_source(settings.tokenizer, "tokenizer"))
    keeps_spaces = isinstance(tokenizer, WholeTextTokenizer)
    settings = replace(settings, pairs=settings.pairs or ("none" if keeps_spaces else "nsp"))
    if corpus and keeps_spaces:
        corpus = _with_long_chapters(corpus, max(settings.seq_len))
    return Request(settings, stores.locate(settings.out, "out"), corpus, tokenizer, filters)


@dataclass(frozen=True)
class Job:
    request: Request
    scratch: Scratch
    finished: dict[int, str]  # by length, the fingerprint of the text of the shards that `out` already holds
    _journals: dict[str, Journal] = field(default_factory=dict)

    def journal(self, stage: str) -> Journal:
        return self._journals.setdefault(stage, Journal(self.scratch.work / stage))

    def results(self, stage: str) -> list[Any]:
        if not self.journal(stage).is_complete():
            raise UserError(f"the job's stage {stage} has not run. Apply the stages in their order, and omit none.")
        return self.journal(stage).in_order()

    @property
    def corpus(self) -> Corpus:
        return self.request.corpus or own_corpus(self.results("collect"))

    def check_out_is_ours(self) -> None:
        if not self.scratch.is_ours():
            raise UserError(f"another job has started in out={self.request.out}. Give each job an out of its own.")


def own_corpus(files: list[Any]) -> Corpus:
    return Corpus("the pipeline's documents", ["input"], None, files, [])
