import json
import logging
import random

import numpy as np
import pytest
import transformers

from bertforge.files.hub import ModelSource
from bertforge.preprocessing.commands import preprocess
from bertforge.preprocessing.commands import vocab as vocab_job
from bertforge.preprocessing.settings import PreprocessSettings, VocabSettings
from bertforge.preprocessing.tokenizer.loading import load_tokenizer

WORDS = {
    "thai": "ฉัน ชอบ กิน ข้าว โรงเรียน หนังสือ แมว สีน้ำเงิน ประเทศ",
    "lao": "ຂ້ອຍ ມັກ ກິນ ເຂົ້າ ໂຮງຮຽນ ປຶ້ມ ແມວ",
    "khmer": "ខ្ញុំ ចូលចិត្ត បាយ សាលា សៀវភៅ ឆ្មា ណាស់",
    "burmese": "ကျွန်တော် ထမင်း စား ကျောင်း စာအုပ် ကြောင်",
    "tibetan": "ང་ ཁ་ལག་ སློབ་གྲྭ་ དེབ་ ཞི་མི་",
    "kana": "わたし ごはん たべる がっこう ねこ テレビ パン",
}


def write_corpus(path, *word_lists):
    rng = random.Random(0)
    texts = ["".join(rng.choices(words.split(), k=rng.randint(60, 90))) for words in word_lists for _ in range(6)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def make(corpus, out, **settings):
    vocab_job.run(VocabSettings([str(corpus)], str(out), workers=1, size=500, **settings))
    return load_tokenizer(ModelSource(str(out), "tokenizer"))


def shards_of(corpus, tokenizer, out):
    settings = PreprocessSettings([str(corpus)], str(out), workers=1, tokenizer=str(tokenizer), pairs="none")
    preprocess.run(settings)
    return json.loads((out / "manifest.json").read_text())["corpus"]


@pytest.mark.parametrize(
    ("kind", "scripts"), [("wordpiece", WORDS), ("bpe", WORDS), ("unigram", WORDS), ("wordpiece", ["kana"])]
)
def test_text_without_spaces_is_kept_whole_and_has_the_ids_of_transformers(kind, scripts, tmp_path):
    texts = write_corpus(tmp_path / "corpus.jsonl", *(WORDS[script] for script in scripts))
    tokenizer = make(tmp_path / "corpus.jsonl", tmp_path / "vocab", kind=kind)
    (tmp_path / "vocab/config.json").write_text('{"model_type": "bert"}')  # as in an export
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path / "vocab")
    mixed = [*texts, f"Word{texts[0]}, {'x' * 250} 12{texts[-1]}"]
    ids, lengths = tokenizer.encode_corpus(mixed)
    rows = [row.tolist() for row in np.split(ids, np.cumsum(lengths)[:-1])]
    assert rows == peer(mixed, add_special_tokens=False).input_ids
    assert [tokenizer.decode(row).replace(" ", "") for row in rows[:-1]] == texts
    assert lengths[0] < len(texts[0]) / 2  # it has learnt more than the letters


def test_preprocess_keeps_such_text_or_counts_what_its_tokenizer_loses(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    texts = write_corpus(corpus := tmp_path / "corpus.jsonl", WORDS["thai"])
    tokenizer = make(corpus, tmp_path / "own")
    kept = shards_of(corpus, tmp_path / "own", tmp_path / "kept")
    assert (kept["unknown_tokens"], kept["left_out"], kept["tokens"]) == (0, {}, tokenizer.encode(texts)[1].sum())

    corpus.write_text(corpus.read_text() + json.dumps({"text": "แมว กิน ข้าว"}))
    assert not make(corpus, tmp_path / "plain", segment=False, strip_accents=False).segments
    assert "left out: 6 words of over 100 characters" in caplog.text
    lost = shards_of(corpus, tmp_path / "plain", tmp_path / "lost")
    assert sorted(lost["left_out"].values()) == [6, len("".join(texts))] and lost["unknown_tokens"] == 6


def test_a_few_such_words_leave_a_vocabulary_as_it_is_and_a_key_keeps_any_long_word(tmp_path):
    (tmp_path / "text").write_text("The gene of a café's cat is short. " * 40 + f"แมว {'acgt' * 40}")
    usual, told = make(tmp_path / "text", tmp_path / "usual"), make(tmp_path / "text", tmp_path / "told", segment=True)
    assert type(transformers.AutoTokenizer.from_pretrained(tmp_path / "usual")) is transformers.BertTokenizer
    assert "cafe" in usual.tokens and usual.encode(["acgt" * 40])[0].tolist() == [usual.unk]
    assert told.decode(told.encode(["acgt" * 40])[0]).replace(" ", "") == "acgt" * 40
