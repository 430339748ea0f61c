"""Every sample corpus, through one job with no setting but its place."""

import json
import re

import pytest
import rjieba

from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.readers.formats import cut_file
from bertforge.preprocessing.settings import CorpusSettings
from bertforge.preprocessing.shards.format import ShardSet
from support.commands import bertforge, hub_model, read_rows, shared_corpus

pytestmark = pytest.mark.slow

# enwiki-extracted-2015 has a test file of its own.
CORPORA = {
    "bert-sample": ("format=blocks encoding=utf-8", "en", "properly"),
    "chinese": ("format=book encoding=utf-8", "zh", "甄 士 隐"),
    "commoncrawl-wet": ("format=wet encoding=utf-8", "en", "Menú principal"),
    "enwiki-extracted-recent": ("format=wikiextractor encoding=utf-8", "en", "Básquetbol"),
    "german": ("format=book encoding=cp1252", "de", "Träumen"),
    "gutenberg-en": ("format=book encoding=cp1252", "en", "Call me Ishmael"),
    "mediawiki-xml": ("format=mediawiki encoding=utf-16", "en", "календар"),
    "parquet": ("format=parquet text_field=contents", "en", "Greek isles"),
    "web-jsonl": ("format=jsonl encoding=utf-8 text_field=text", "en", "Magalhães"),
    "wikitext-2": ("format=wikitext encoding=utf-8", "en", "Dürenstein"),
}
NOWHERE = r"< /? ?doc\b|@ - @|< unk >|WARC -|Content - Length|Gutenberg - tm|Ã [©¼¤¶]|â €|\\ n\b"
OWN_MARKUP = {
    "gutenberg-en": "Gutenberg",
    "german": "Gutenberg",
    "wikitext-2": "@ [,.] @|= =",
    "mediawiki-xml": r"\{ \{|\[ \[|\] \]|' ' '|< ref|thumb \||Category :|Категория :|REDIRECT|colspan|& nbsp",
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    sources = [f"sources.{name}.input={shared_corpus(name)}" for name in CORPORA]
    tokenizer = hub_model("google-bert/bert-base-multilingual-cased")
    settings = ["dupe_factor=1", "pairs=none", "seq_len=512", "validation_share=0", "masking=whole_word"]
    bertforge("preprocess", *sources, f"tokenizer={tokenizer}", f"out={folder}", "workers=1", *settings)
    return folder


@pytest.fixture(scope="module")
def rows_of(out):
    rows = read_rows(out)
    files = [name for name in CORPORA for path in shared_corpus(name).rglob("*") if path.is_file()]
    owners = [files[document >> 40] for document in rows["doc_a"].to_pylist()]

    def restored(name):
        for row in rows.filter([owner == name for owner in owners]).to_pylist():
            for position, original in zip(row["masked_positions"], row["masked_ids"], strict=True):
                row["input_ids"][position] = original
            yield row

    return restored


@pytest.mark.parametrize("name", CORPORA)
def test_the_rows_hold_the_text_and_none_of_its_wrapping(name, out, rows_of):
    layout, language, phrase = CORPORA[name]
    tokenizer = ShardSet(out).tokenizer
    text = "\n".join(tokenizer.decode(row["input_ids"]) for row in rows_of(name))
    assert phrase in text
    files = find_corpus(CorpusSettings([str(shared_corpus(name))], str(out))).files
    own_layouts = {str(next(cut_file(file.path, file.options)).layout) for file in files}
    reported = re.findall(r"(?m)^read \d+ files? as (.*)", (out / "report.txt").read_text())
    assert any(own.startswith(layout) for own in own_layouts) and own_layouts <= set(reported)
    assert not re.findall(f"{NOWHERE}|{OWN_MARKUP.get(name, NOWHERE)}", text)
    source = json.loads((out / "manifest.json").read_text())["corpus"]["sources"][name]
    assert next(iter(source["languages"])) == language


def test_chinese_words_are_those_of_the_segmenter_and_are_masked_whole(out, rows_of):
    pieces, agreed, words = ShardSet(out).tokenizer.tokens, 0, 0
    for row in list(rows_of("chinese"))[:200]:
        text = "".join(pieces[index] if len(pieces[index]) == 1 else " " for index in row["input_ids"])
        for word, start, stop in rjieba.tokenize(text):
            if re.fullmatch("[\u4e00-\u9fff]{2,}", word):
                words += 1
                agreed += row["word_starts"][start : stop + 1] == [True, *[False] * (len(word) - 1), True]
        masked = set(row["masked_positions"])
        assert all((at in masked) == (at - 1 in masked) for at, starts in enumerate(row["word_starts"]) if not starts)
    assert words > 10_000 and agreed / words > 0.99
