"""Cutting text into words and words into tokens in arrays, against regular expressions and `tokenizers`."""

import random
import re

import numpy as np
import pytest
import tokenizers

from bertforge.preprocessing import ragged
from bertforge.preprocessing.tokenizer.arrays import trie, words
from bertforge.preprocessing.tokenizer.bulk import as_array, bytes_of
from bertforge.preprocessing.tokenizer.unspaced import HAN

# Words of about a key's 16 bytes share their start, and the Han characters lie at the ends of their ranges.
PARTS = [
    *"  ab,.\x00\x7f\t\n\xa0\u3000\x1cé。—\u33ff\u3400\u4dbf\u4dc0\u4e00\u9fff\ua000𠀀",
    "x" * 7,
    "x" * 8,
    "x" * 15,
]


@pytest.fixture
def texts(monkeypatch):
    """Many pieces, and a table so small that most words miss it."""
    for name, value in {"_PIECE_BYTES": 200, "_PIECE_WORDS": 50, "_MOST_SLOT_BITS": 6}.items():
        monkeypatch.setattr(words, name, value)
    monkeypatch.setattr(ragged, "_PART", 64)
    rng = random.Random(0)
    return ["", *("".join(rng.choices(PARTS, k=rng.randrange(12))) for _ in range(1500)), "", " "]


@pytest.mark.parametrize("splits_han", [False, True])
def test_each_distinct_word_is_held_once_and_its_ids_go_wherever_it_stands(splits_han, texts):
    apart = r"!-/:-@\[-`{-~—" + HAN * splits_han
    expected = [re.findall(f"[{apart}]|[^ {apart}]+", text) for text in texts]
    found = words.bert_words(as_array(texts), splits_han)
    distinct = found.distinct.to_pylist()
    assert sorted(distinct) == sorted({word for own in expected for word in own})

    spelt = [[ord(letter) for letter in word if letter != "a"] for word in distinct]  # so that some have no ids
    ids, lengths = found.spread(np.concatenate(spelt).astype(np.uint32), np.array(list(map(len, spelt))))
    rows = ["".join(map(chr, row)) for row in np.split(ids, np.cumsum(lengths)[:-1])]
    assert rows == ["".join(own).replace("a", "") for own in expected]


def test_spaced_words_end_where_white_space_begins_and_where_two_scripts_meet(texts):
    cut = re.compile(f"(?<=[\\S\x1c])(?=[ \n])|(?<=[{HAN}])(?=。)|(?<=。)(?=[{HAN}])")
    data, offsets = bytes_of(as_array(texts))
    parts = np.split(data, words.spaced_bounds(data, offsets, b" \n", (HAN, "。"))[1:-1])
    assert [part.tobytes().decode() for part in parts] == [part for text in texts for part in cut.split(text) if part]


@pytest.mark.parametrize("texts", [[], [""], ["  "]])
def test_texts_with_no_word_have_no_ids(texts):
    ids, lengths = words.bert_words(as_array(texts), True).spread(np.zeros(0, np.uint16), np.zeros(0, np.int64))
    assert not len(ids) and lengths.tolist() == [0] * len(texts)


@pytest.mark.parametrize("size", [0, 6, 40, 300])
def test_the_trie_gives_the_ids_of_wordpiece_also_where_a_word_cannot_be_spelt(size, monkeypatch):
    monkeypatch.setattr(trie, "_WORDS_AT_ONCE", 100)
    rng = random.Random(size)
    tokens = [rng.choice(["", "##"]) + "".join(rng.choices("aaZ0#é", k=rng.randint(1, 4))) for _ in range(size)]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys([*tokens, "##", "[UNK]"]))}
    plain = ["".join(rng.choices("aaZ0", k=rng.randint(1, 12))) for _ in range(400)]
    model = tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]")
    ids, lengths = trie.Trie(vocabulary, "##", vocabulary["[UNK]"]).encode(as_array(plain), np.uint16)
    rows = [row.tolist() for row in np.split(ids, np.cumsum(lengths)[:-1])]
    assert rows == [[token.id for token in model.tokenize(word)] for word in plain]
