"""The keys of `vocab`, `preprocess` and `inspect`."""

from dataclasses import dataclass

from bertforge.files.keys import REQUIRED, key

FORMATS = ("auto", "wikiextractor", "jsonl", "blocks", "lines", "book")


@dataclass
class CorpusSettings:
    input: list[str] = key([REQUIRED], "the corpus: a file, folder, glob or [list,of,them]")
    out: str = key(REQUIRED, "the folder to write")
    format: str = key("auto", "how the files are laid out; auto decides per file", choices=FORMATS)
    encoding: str = key("auto", "the files' encoding, as a Python codec name; auto decides per file")
    text_field: str = key("text", "the field of a JSON line that holds the text")
    workers: int | None = key(None, "worker processes; null uses every core", least=1)
    runner: str = key("local", "the Beam runner", choices=("local",))


@dataclass
class VocabSettings(CorpusSettings):
    size: int = key(30522, "pieces in the vocabulary, special tokens included", least=32, most=1 << 21)
    lowercase: bool = key(True, "lower-case the text and strip its accents")
    sample_mb: int = key(1000, "train on about this much text, drawn from the whole corpus", least=1)


@dataclass
class PreprocessSettings(CorpusSettings):
    tokenizer: str = key(REQUIRED, "a folder from `bertforge vocab`, a model folder or a Hub name")
    seq_len: list[int] = key([128], "most tokens in a row; [128,512] writes out/128 and out/512", least=8, most=32768)
    dupe_factor: int = key(5, "passes over the corpus, each with fresh pairs and masks", least=1, most=1000)
    seed: int = key(0, "fixes the pairs, masks, order and validation split", least=0, most=2**63 - 1)
    pairs: str = key("nsp", "next sentence, sentence order, or one segment a row", choices=("nsp", "sop", "none"))
    masking: str = key("token", "what is masked as a unit", choices=("token",))
    mask_rate: float = key(0.15, "share of the ordinary tokens to predict", least=0.001, most=1)
    short_rows: float = key(0.1, "share of rows that aim at a random shorter length", least=0, most=1)
    language: str = key("en", "language code for the sentence splitter")
    dedup: bool = key(True, "drop documents whose tokens repeat an earlier document's")
    validation_share: float = key(0.01, "share of the tokens held out, in whole documents", least=0, most=0.5)
    validation_tokens: int = key(2_000_000, "most tokens held out", least=0)


@dataclass
class InspectSettings:
    data: str = key(REQUIRED, "a folder written by `bertforge preprocess`")
    rows: int = key(3, "decoded rows to show", least=0)
    json: bool = key(False, "print the statistics as JSON")
