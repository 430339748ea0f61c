import pickle
import random
import shutil

import numpy as np
import pytest
import transformers

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.preprocessing.commands import vocab as vocab_job
from bertforge.preprocessing.settings import VocabSettings
from bertforge.preprocessing.stages import word_counts
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from support.commands import bertforge, contents, error_of, hub_model

AWKWARD = [
    "Élan",
    "it's",
    "naïve",
    "你好",
    "ΣΟΦΟΣ",
    "a\x0cb",
    "\u0301",
    "\xa0",
    "\t",
    " ",
    " ",
    " ",
    "x" * 120,
    "🙂",
    "##s",
    *("Word", "word", "U.S.", "a=\u0338b", "\u037e", "İ", "第１回，", "豈", "_", "\x00", "▁", *"–—‘’“”…"),
]


def load(name):
    return load_tokenizer(ModelSource(str(name), "tokenizer"))


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-bert/bert-base-cased"])
def test_every_form_of_a_published_tokenizer_gives_the_ids_of_transformers(name, tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices(AWKWARD, k=rng.randrange(12))) for _ in range(300)]
    expected = transformers.AutoTokenizer.from_pretrained(hub_model(name))(texts, add_special_tokens=False)["input_ids"]
    published = load(name)
    published.save(tmp_path / "saved")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/vocab.txt").write_text("\r\n".join(published.tokens), "utf-8-sig")
    for tokenizer in (published, load(tmp_path / "saved"), load(tmp_path / "bare")):
        ids, lengths = tokenizer.encode(texts)
        assert [part.tolist() for part in np.split(ids, np.cumsum(lengths)[:-1])] == expected
        assert tokenizer.fingerprint == published.fingerprint
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert reloaded(texts, add_special_tokens=False)["input_ids"] == expected


def test_special_tokens_in_a_corpus_are_text_also_in_a_worker(vocab):
    tokenizer = pickle.loads(pickle.dumps(load(vocab)))
    assert tokenizer.decode(tokenizer.encode_corpus(["[SEP] [MASK]"])[0]) == "[ sep ] [ mask ]"


def test_a_vocabulary_without_a_mask_token_is_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nword\n")
    with pytest.raises(UserError, match=r"lacks \[MASK\]"):
        load(tmp_path)


def test_vocab_is_repeatable_and_never_overwrites_another(corpus, vocab, tmp_path):
    assert len(load(vocab)) == 601 and "the" in load(vocab).tokens
    bertforge("vocab", f"input={corpus}", f"out={tmp_path}/again", "size=601")
    assert contents(tmp_path / "again") == contents(vocab)
    cased = [f"input={corpus}", "size=601", "lowercase=false"]
    assert "different vocabulary" in error_of("vocab", *cased, f"out={tmp_path}/again")
    assert contents(tmp_path / "again") == contents(vocab)
    shutil.rmtree(tmp_path / "again")
    bertforge("vocab", *cased, f"out={tmp_path}/again")
    assert "The" in load(tmp_path / "again").tokens


def make(corpus, out, **settings):
    vocab_job.run(VocabSettings([str(corpus)] if corpus else [], str(out), workers=1, **settings))
    return load(out)


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_each_kind_is_repeatable_and_gives_the_ids_of_transformers(kind, corpus, tmp_path):
    tokenizer = make(corpus, tmp_path / "first", kind=kind, size=700)
    bertforge("vocab", f"input={corpus}", f"out={tmp_path}/second", f"kind={kind}", "size=700")
    assert contents(tmp_path / "first") == contents(tmp_path / "second") and len(tokenizer) == 700
    tokenizer.save(tmp_path / "again")
    assert load(tmp_path / "again").fingerprint == tokenizer.fingerprint

    (tmp_path / "again/config.json").write_text('{"model_type": "bert"}')
    peer, rng = transformers.AutoTokenizer.from_pretrained(tmp_path / "again"), random.Random(0)
    texts = ["".join(rng.choices([*AWKWARD, "the object"], k=rng.randrange(12))) for _ in range(300)]
    ids, lengths = tokenizer.encode(texts)
    assert [part.tolist() for part in np.split(ids, np.cumsum(lengths)[:-1])] == peer(
        texts, add_special_tokens=False
    ).input_ids
    assert peer("the", "the").token_type_ids == [0, 0, 0, 1, 1]
    ids, _ = tokenizer.encode(["The unsubscriptable object"])
    assert tokenizer.decode(ids) == "the unsubscriptable object" and tokenizer.starts_word[ids].sum() == 3 < len(ids)


@pytest.mark.parametrize(("lowercase", "strip_accents", "expected"), [(True, False, "élan"), (False, True, "Elan")])
def test_accents_are_a_setting_of_their_own(lowercase, strip_accents, expected, tmp_path):
    (tmp_path / "text").write_text("Élan vital " * 9)
    tokenizer = make(tmp_path / "text", tmp_path / "out", size=200, lowercase=lowercase, strip_accents=strip_accents)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").tokenize("Élan") == [expected]
    assert tokenizer.decode(tokenizer.encode(["Élan"])[0]) == expected


def test_the_trainer_gets_only_the_commonest_words(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(word_counts, "MOST_WORDS", 40)
    assert {"the", "object"} < set(pieces := make(corpus, tmp_path, size=5000).tokens) and len(pieces) < 200


def test_a_published_vocabulary_takes_a_domains_words_and_keeps_its_ids(corpus, tmp_path):
    base = load(name := hub_model("google-bert/bert-base-uncased"))
    grown = make(corpus, tmp_path / "found", extend=name, new_words=50)
    assert grown.tokens[: len(base)] == base.tokens and len(grown) == len(base) + 50 and "tuple" in grown.tokens
    (tmp_path / "words").write_text("Imatinib\nthe\n")
    assert make(None, tmp_path / "told", extend=name, words=str(tmp_path / "words")).tokens[len(base) :] == ["imatinib"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "told").tokenize("Imatinibs") == ["imatinib", "##s"]
