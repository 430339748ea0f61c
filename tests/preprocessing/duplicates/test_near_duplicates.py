"""`dedup=near`, judged by exact similarities of the text."""

import json
import random
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from benchmarks.near_duplicates import read_texts
from benchmarks.planted_copies import (
    closest_earlier,
    documents_in,
    jaccard,
    near_copy,
    shingles_of,
    words_in,
    write_texts,
)
from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.preprocessing.commands import preprocess
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.corpus.splits import DUPLICATE, NEAR_DUPLICATE, TRAIN, VALIDATION, assign_documents
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.dedup_settings import NearSettings
from bertforge.preprocessing.duplicates import matching, screening, sketching
from bertforge.preprocessing.settings import PreprocessSettings, SourceSettings
from bertforge.preprocessing.stages.near_duplicates import NearSearch
from bertforge.preprocessing.stages.tokenize import tokenize
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from support.commands import hub_model, shared_corpus
from support.s3_server import s3_server

PAGE = (
    "The café on the harbour road opened in 1987, and its owner's naïve plan was to serve nothing but soup. "
    "Fishermen came for the stove; students came because nobody asked them to leave before the last ferry."
)


@pytest.fixture(scope="module")
def bert():
    return load_tokenizer(ModelSource(hub_model("google-bert/bert-base-uncased"), "tokenizer"))


@pytest.fixture
def tokenizer(request, small_tokenizers):
    small = small_tokenizers / request.param
    return load_tokenizer(
        ModelSource(str(small) if small.exists() else hub_model(f"google-bert/{request.param}"), "tokenizer")
    )


@pytest.fixture(scope="module")
def articles():
    texts = read_texts([shared_corpus("enwiki-extracted-recent") / "AA" / f"wiki_0{n}" for n in range(4)])
    return [text[:1500] for text in texts]


@pytest.fixture(scope="module")
def words(articles):
    return sorted({word.lower() for word in words_in(articles[:100]) if word.isascii() and word.isalpha()})


def copies_of(texts, similarity, words):
    """{index: copy}"""
    rng = random.Random(0)
    return {at: copy for at, text in enumerate(texts) if (copy := near_copy(text, similarity, words, rng))}


def search_of(files, tokenizer, folder, scratch=None, workers=1, **keys):
    """`files` are lists of texts."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    for number, texts in enumerate(files):
        write_texts(folder / f"{number:03}.jsonl", texts)
    keys = {"dedup": "near", "language": "en", "pairs": "none", "validation_share": 0} | keys
    corpus = find_corpus(settings := PreprocessSettings(input=[str(folder)], out="unused", **keys))
    scratch = scratch or folder
    blocks = [block for file in corpus.files for block in tokenize(WorkItem([file], scratch), tokenizer, 0).blocks]
    assert sum(len(block.lengths) for block in blocks) == sum(map(len, files))
    return NearSearch(blocks, corpus, tokenizer, settings, scratch, workers)


def table_of(search):
    def run(work, items):
        return [work(item) for _, item in items]

    sketched = run(search.sketch, search.plan_sketches())
    matched = run(search.match, search.plan_matches(sketched))
    clusters = search.clusters(run(search.screen, search.plan_screening(sketched, matched)))
    return assign_documents(search.blocks, search.corpus, search.settings, clusters)


def originals_of(texts, tokenizer, folder, **near):
    return table_of(search_of([texts], tokenizer, folder, near=NearSettings(**near))).originals.tolist()


def test_planted_copies_are_dropped_and_distinct_articles_are_not(articles, words, bert, tmp_path):
    copies = copies_of(articles[:600], 0.85, words)
    table = table_of(search_of([articles, list(copies.values())], bert, tmp_path))
    assert len(copies) > 250 and len(articles) > 2000
    assert np.mean(table.originals[len(articles) :] == table.originals[list(copies)]) >= 0.95

    dropped = np.flatnonzero(table.splits[: len(articles)] != TRAIN).tolist()
    distinct = [at for at, (similarity, _) in closest_earlier(articles, dropped).items() if similarity < 0.7]
    assert len(distinct) < 0.001 * len(articles)
    near = np.flatnonzero(table.splits == NEAR_DUPLICATE)
    assert (table.originals[near] < near).all() and (table.splits[table.originals[near]] == TRAIN).all()


def test_a_pair_that_is_kept_is_not_parted_by_the_validation_split(articles, words, bert, tmp_path):
    texts = [text for text in articles if len(text) > 600][:300]
    copies = copies_of(texts[:100], 0.72, words)
    search = search_of([texts, list(copies.values())], bert, tmp_path, validation_share=0.15)
    table = table_of(search)
    pairs = np.column_stack([table.splits[list(copies)], table.splits[len(texts) :]])
    assert np.sum(pairs[:, 1] != NEAR_DUPLICATE) > 50  # of which a random split would part a quarter
    assert not ((pairs == TRAIN).any(axis=1) & (pairs == VALIDATION).any(axis=1)).any()
    assert table.tokens(VALIDATION) > 0.14 * (table.tokens(TRAIN) + table.tokens(VALIDATION))


def test_the_result_is_the_same_however_the_work_is_cut_and_wherever_scratch_is(
    articles, words, bert, tmp_path, monkeypatch
):
    texts = articles[:150] + [
        copy for level in (0.7, 0.8, 0.9) for copy in copies_of(articles[:50], level, words).values()
    ]
    texts += [f"{PAGE} {word}" for word in words[:40]] + ["Too short.", articles[3]]
    random.Random(0).shuffle(texts)
    monkeypatch.setattr(sketching, "_LONGEST_WHOLE", 250)
    whole = table_of(search_of([texts], bert, tmp_path, validation_share=0.1))
    assert all(whole.count(split) for split in (VALIDATION, DUPLICATE, NEAR_DUPLICATE))

    for name, value in {
        "BUCKET_BANDS": 1500,
        "_FEWEST_ITEM_TOKENS": 1,
        "_GROUP_TOKENS": 999,
        "_LONGEST_GAP": 40,
    }.items():
        monkeypatch.setattr(sketching, name, value)
    monkeypatch.setattr(matching, "_BANDS_AT_ONCE", 300)
    monkeypatch.setattr(screening, "_MOST_ITEM_PARTS", 2)
    with s3_server() as store:
        scratch = stores.locate(store.bucket(), "scratch")
        search = search_of([texts[:7], texts[7:200], texts[200:]], bert, tmp_path, scratch, 3, validation_share=0.1)
        parted = table_of(search)
        stores.remove(*(scratch / name for name in stores.names_in(scratch) if name.startswith("tokens-")))
        resumed = table_of(search)
        assert list(store.contents(scratch)) == ["near-clusters"]
    for table in (parted, resumed):
        assert np.array_equal(table.splits, whole.splits) and np.array_equal(table.originals, whole.originals)


@pytest.mark.parametrize("tokenizer", ["roberta", "bert-base-multilingual-cased"], indirect=True)
def test_any_tokenizer_finds_the_same_chinese_copies(tokenizer, tmp_path):
    book = "".join(shared_corpus("chinese/hongloumeng.txt").read_text().split())
    texts = [book[start : start + 300] for start in range(20_000, 32_000, 300)]
    copies = copies_of(texts, 0.92, words_in(texts))
    assert len(copies) > 30
    assert originals_of([*texts, *copies.values()], tokenizer, tmp_path) == [*range(len(texts)), *copies]


@pytest.mark.parametrize("tokenizer", ["bert-base-multilingual-cased", "roberta"], indirect=True)
def test_case_accents_and_punctuation_do_not_count(tokenizer, tmp_path):
    plain = unicodedata.normalize("NFD", PAGE).encode("ascii", "ignore").decode()
    texts = [PAGE, PAGE.title(), plain, PAGE.replace(" ", " « ").replace("'", "-"), PAGE.replace("soup", "soap")]
    assert originals_of(texts, tokenizer, tmp_path, threshold=1) == [0, 0, 0, 0, 4]


@pytest.mark.parametrize("tokenizer", ["xlm-roberta"], indirect=True)
def test_a_unigram_tokenizers_words_are_spelt_out(tokenizer, tmp_path):
    page = PAGE.replace("ï", "i")
    texts = [page, page.title(), page.replace(" ", ", "), page.replace("but soup", "butsoup")]
    assert originals_of(texts, tokenizer, tmp_path, threshold=1) == [0, 0, 0, 3]


@pytest.mark.parametrize("fold_numbers", [False, True])
def test_documents_with_little_to_compare_are_not_merged(fold_numbers, bert, tmp_path):
    rng = random.Random(0)
    unknown = [" ".join(rng.choices("鑫淼焱垚犇", k=150 + n)) + f" {PAGE}" for n in range(3)]
    assert set(bert.encode(["鑫淼焱垚犇"])[0]) == {bert.unk}
    tables = [f"{PAGE} " + " ".join(str(rng.randrange(1000)) for _ in range(100)) for _ in range(3)]
    texts = [
        *unknown,
        *tables,
        "?!",
        "... --- ...",
        "* * * * * *",
        "Good morning.",
        "Good morning!",
        "one two three four",
    ]
    assert originals_of(texts, bert, tmp_path, fold_numbers=fold_numbers) == list(range(len(texts)))


def test_numbers_count_unless_they_are_folded(bert, tmp_path):
    texts = [
        f"The {year} race was held on {day} March {year} and ended in Ghent." for year, day in ((1949, 13), (1950, 5))
    ]
    texts.append(texts[0].replace("1949", "1949b"))
    assert originals_of(texts, bert, tmp_path) == [0, 1, 2]
    assert originals_of(texts, bert, tmp_path, fold_numbers=True) == [0, 0, 2]


def test_a_page_that_drifts_is_kept_again_when_little_of_it_is_left(words, bert, tmp_path):
    text = random.Random(0).choices(words, k=1000)
    texts = [" ".join(text[start : start + 200]) for start in range(0, 800, 8)]  # neighbours have similarity 0.92
    originals = originals_of(texts, bert, tmp_path)
    assert 5 < len(set(originals)) < 25
    assert min(jaccard(shingles_of(texts[at]), shingles_of(texts[first])) for at, first in enumerate(originals)) > 0.4


def test_a_lower_threshold_finds_looser_copies(articles, words, bert, tmp_path):
    copies = copies_of(articles[:60], 0.65, words)
    texts = [*articles[:60], *copies.values()]
    found = [
        np.mean(np.equal(originals_of(texts, bert, tmp_path, threshold=at)[60:], list(copies))) for at in (0.5, 0.75)
    ]
    assert found[0] > 0.9 and found[1] < 0.1


def test_the_job_drops_copies_across_sources_and_keeps_the_first(articles, words, vocab, tmp_path):
    texts = [text for text in articles if len(text) > 600][:30]
    later = [*copies_of(texts[:10], 0.92, words).values(), texts[11], *texts[20:]]
    write_texts(tmp_path / "a.jsonl", texts[:20])
    write_texts(tmp_path / "b.jsonl", later)
    sources = {name: SourceSettings([str(tmp_path / f"{name}.jsonl")]) for name in "ab"}
    keys = {"tokenizer": str(vocab), "workers": 1, "dupe_factor": 1, "language": "en", "validation_share": 0}
    preprocess.run(PreprocessSettings(sources=sources, out=str(tmp_path / "out"), dedup="near", pairs="none", **keys))
    kept = documents_in(tmp_path / "out", "train", [20, len(later)])
    assert kept.tolist() == [True] * 20 + [False] * (len(later) - 10) + [True] * 10 and len(later) > 15
    assert json.loads((tmp_path / "out/manifest.json").read_text())["settings"]["near"]["threshold"] == 0.75

    with pytest.raises(UserError, match=r"near\.ngram has no effect with dedup=true\. Set dedup=near"):
        preprocess.run(
            PreprocessSettings(sources=sources, out=str(tmp_path / "other"), near=NearSettings(ngram=3), **keys)
        )
