import pickle
import random
import shutil

import numpy as np
import pytest
import transformers

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.preprocessing.tokenizer import load_tokenizer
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
    (tmp_path / "bare/vocab.txt").write_text("\r\n".join(published.pieces), "utf-8-sig")
    for tokenizer in (published, load(tmp_path / "saved"), load(tmp_path / "bare")):
        ids, lengths = tokenizer.encode(texts)
        assert [part.tolist() for part in np.split(ids, np.cumsum(lengths)[:-1])] == expected
        assert tokenizer.fingerprint == published.fingerprint
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert reloaded(texts, add_special_tokens=False)["input_ids"] == expected


def test_special_tokens_in_a_corpus_are_text_also_in_a_worker(vocab):
    tokenizer = pickle.loads(pickle.dumps(load(vocab)))
    assert tokenizer.decode(tokenizer.encode(["[SEP] [MASK]"])[0]) == "[ sep ] [ mask ]"


def test_a_vocabulary_without_a_mask_token_is_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nword\n")
    with pytest.raises(UserError, match=r"lacks \[MASK\]"):
        load(tmp_path)


def test_vocab_is_repeatable_and_never_overwrites_another(corpus, vocab, tmp_path):
    assert len(load(vocab)) == 601 and "the" in load(vocab).pieces
    bertforge("vocab", f"input={corpus}", f"out={tmp_path}/again", "size=601")
    assert contents(tmp_path / "again") == contents(vocab)
    cased = [f"input={corpus}", "size=601", "lowercase=false"]
    assert "different vocabulary" in error_of("vocab", *cased, f"out={tmp_path}/again")
    assert contents(tmp_path / "again") == contents(vocab)
    shutil.rmtree(tmp_path / "again")
    bertforge("vocab", *cased, f"out={tmp_path}/again")
    assert "The" in load(tmp_path / "again").pieces
