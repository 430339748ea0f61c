"""The keys of `vocab`, `preprocess` and `inspect`."""

from dataclasses import dataclass, field

from bertforge.files.keys import REQUIRED, key
from bertforge.files.tables.records import SEPARATORS
from bertforge.preprocessing.dedup_settings import NearSettings
from bertforge.preprocessing.filter_settings import FilterSettings

FORMATS = (
    *("auto", "mediawiki", "wikiextractor", "wikitext", "wet", "jsonl", "json", "csv", "tsv", "parquet", "arrow"),
    *("blocks", "lines", "book", "warc", "html", "jats"),
)
MASKINGS = ("token", "whole_word", "span")
TOKENIZER_KINDS = ("wordpiece", "bpe", "unigram", "bytelevel")


@dataclass
class SourceSettings:
    input: list[str] = key([REQUIRED], "the source's file, folder, glob, URL or [list,of,them]")
    weight: float | None = key(None, "its share of the training tokens, relative to the others'", least=1e-9)
    format: str | None = key(None, "its format; null takes the top-level format", choices=FORMATS)
    encoding: str | None = key(None, "its encoding; null takes the top-level encoding")
    text_field: str | None = key(None, "its text field; null takes the top-level text_field")
    separator: str | None = key(None, "its separator; null takes the top-level one", choices=("auto", *SEPARATORS))
    header: str | None = key(None, "its header's line; null takes the top-level header")
    language: str | None = key(None, "its language; null takes the top-level language")


@dataclass
class DaskSettings:
    address: str | None = key(None, "a running Dask scheduler; null starts a private cluster for the job")
    slurm: bool = key(False, "start that cluster's workers on the Slurm job's nodes, and not on this machine")


@dataclass
class CleanSettings:
    letters: bool = key(True, "mend garbled letters, such as â€™ for ’")
    escapes: bool | None = key(
        None, "restore line breaks that a table stores as \\n; null does so where most texts have them"
    )
    gutenberg: bool = key(True, "take out Project Gutenberg's header, licence and marks for emphasis")
    wiki: bool = key(True, "take titles, headings and left-over markup out of WikiExtractor's and WikiText's articles")
    wrapping: bool = key(True, "join the hard-wrapped lines of a book")


@dataclass
class CorpusSettings(FilterSettings):
    input: list[str] = key([], "the corpus: a file, folder, glob, URL or [list,of,them]")
    out: str = key(REQUIRED, "the folder or URL to write")
    sources: dict[str, SourceSettings] = key(
        {}, "instead of input: sources.NAME.input, and optionally its .weight, .format, .text_field and so on"
    )
    format: str = key("auto", "how the files are laid out; auto decides per file", choices=FORMATS)
    encoding: str = key("auto", "the files' encoding, as a Python codec name; auto decides per file")
    text_field: str = key("auto", "the field or column with the text, or several as a+b; auto decides per file")
    separator: str = key("auto", "between a CSV file's cells; none for one column", choices=("auto", *SEPARATORS))
    header: str = key("auto", "the line of a CSV file's header, or none; auto decides per file")
    clean: CleanSettings = field(default_factory=CleanSettings)
    skip_bad: bool = key(False, "count broken records and unreadable files and go on, instead of stopping")
    scratch: str | None = key(
        None, "the folder or URL for temporary files; null is inside out, but beside it for vocab on a disk"
    )
    workers: int | None = key(None, "worker processes; null uses every core", least=1)
    runner: str = key("local", "local, dask, or the name of another Beam runner, such as FlinkRunner")
    runner_options: list[str] = key([], "[--flag=value,...] for Beam, passed on as they are")
    dask: DaskSettings = field(default_factory=DaskSettings)


@dataclass
class VocabSettings(CorpusSettings):
    size: int = key(30522, "tokens in the vocabulary, special tokens included", least=32, most=1 << 21)
    kind: str = key("wordpiece", "the algorithm; bytelevel is ModernBERT's", choices=TOKENIZER_KINDS)
    lowercase: bool | None = key(None, "lower-case the text; null does so, unless kind=bytelevel")
    strip_accents: bool | None = key(
        None, "turn é into e; null does so if lowercase does, unless segmenting or kind=bytelevel"
    )
    sample_mb: int = key(1000, "train on about this much text, drawn from the whole corpus", least=1)
    extend: str | None = key(None, "instead of training, add words to this tokenizer: a folder, URL or Hub name")
    new_words: int = key(1000, "with extend, how many of the corpus's words to add", least=1)
    words: str | None = key(None, "with extend and instead of a corpus, a file of the words to add")
    segment: bool | None = key(
        None, "cut text without spaces, such as Thai, into short runs; null if the corpus has it"
    )


@dataclass
class PreprocessSettings(CorpusSettings):
    tokenizer: str = key(REQUIRED, "a folder from `bertforge vocab`, a model folder, a URL or a Hub name")
    seq_len: list[int] = key([128], "most tokens in a row; [128,512] writes out/128 and out/512", least=8, most=32768)
    dupe_factor: int = key(5, "passes over the corpus, each with fresh pairs and masks", least=1, most=1000)
    seed: int = key(0, "fixes the pairs, masks, order and validation split", least=0, most=2**63 - 1)
    pairs: str | None = key(
        None,
        "next sentence, sentence order, or one segment a row; null is nsp with BERT's kind of tokenizer, else none",
        choices=("nsp", "sop", "none"),
    )
    masking: str = key("token", "mask single tokens, whole words, or spans of words", choices=MASKINGS)
    mask_rate: float = key(0.15, "share of the tokens to predict, not counting special ones", least=0.001, most=1)
    short_rows: float = key(0.1, "share of rows that aim at a random shorter length", least=0, most=1)
    language: str = key("auto", "a code such as en or zh, for splitting sentences and words; auto detects it")
    dedup: bool | str = key(
        True,
        "drop documents whose tokens repeat an earlier document's; near also drops those that nearly do",
        choices=(True, False, "near"),
    )
    near: NearSettings = field(default_factory=NearSettings)
    exclude: list[str] = key([], "test sets (a file, folder, glob or [list]): documents that quote them are dropped")
    exclude_ngram: int = key(13, "words in a row that count as a quotation", least=3, most=100)
    sample_mb: float | None = key(None, "try the settings on this much text, from all over the corpus", least=0.01)
    validation_share: float = key(0.01, "share of the tokens held out, in whole documents", least=0, most=0.5)
    validation_tokens: int = key(2_000_000, "most tokens held out", least=0)
    check_disk: bool = key(True, "refuse to start if the disk seems too small")


@dataclass
class InspectSettings:
    data: str = key(REQUIRED, "a folder or URL written by `bertforge preprocess`")
    rows: int = key(3, "decoded rows to show", least=0)
    sample_mb: float | None = key(
        None, "measure on this much of each split; 0 is all; null is all on a disk, and 32 in a store", least=0
    )
    json: bool = key(False, "print the statistics as JSON")
