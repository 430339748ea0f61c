"""Byte-level BPE and SentencePiece: the ids of `AutoTokenizer`, whatever the files and the white space."""

import itertools
import json
import pickle
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.preprocessing.commands import vocab as vocab_job
from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.readers.documents import text_of
from bertforge.preprocessing.settings import VocabSettings
from bertforge.preprocessing.tokenizer import bulk, extending
from bertforge.preprocessing.tokenizer.arrays import merges
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from support.commands import bertforge, contents, hub_model, shared_corpus
from support.corpora import read

FAMILIES = ["modernbert", "roberta", "xlm-roberta"]
SPACES = [*" " * 8, *"\n\n\t\r\xa0\u3000\u2003\x85\x1c\u200b", "  ", " " * 30, "\r\n"]
SPECIAL = ["[MASK]", "<mask>", "<s>", "</s>", "[SEP]", "<unk>", "＜s＞", "[unused0]", "|||IP_ADDRESS|||"]
AWKWARD = [*SPACES, *SPECIAL, "the", "The", "object", "it's", "'s", "e\u0301", "=\u0338", "12", "你好", "ไทย", "ΣΟΦΟΣ"]
AWKWARD += [*"'.,_]é。🙂▁ﬁ¨\u0301\u0600\x00", *"，“’—(-", "你好。世界", "\n\nThe", "internationalization"]
SCRIPTS = [
    "Москва — столица России, город федерального значения.\n\nНаселение: 13 010 112 человек.",
    "القاهرة هي عاصمة جمهورية مصر العربية وأكبر مدنها، ويقطنها ١٠ ملايين.",
    "हिन्दी विश्व की एक प्रमुख भाषा है और भारत की राजभाषा है।",
    "กรุงเทพมหานครเป็นเมืองหลวงของประเทศไทย 東京は日本の首都です。서울은 대한민국의 수도이다.",
    "def f(x):\n\tif x:\n        return 1  # one\n",
]


def load(name, of_model=True):
    return load_tokenizer(ModelSource(str(name), "init"), of_model)


def awkward_texts(seed, count=400):
    rng = random.Random(seed)
    return ["".join(rng.choices(AWKWARD, k=rng.randrange(10))) for _ in range(count)]


def rows_of(ids, lengths):
    return [part.tolist() for part in np.split(ids, np.cumsum(lengths)[:-1])]


def check_against(peer, ours, texts):
    expected = peer(texts, add_special_tokens=False, return_offsets_mapping=True)
    assert rows_of(*ours.encode(texts)) == expected.input_ids
    placed = list(ours.encode_with_places(texts))
    assert [one.ids.tolist() for one in placed] == expected.input_ids
    assert [list(map(tuple, one.spans.tolist())) for one in placed] == expected.offset_mapping
    (a, b), (before, between, after, marks_b) = rows_of(*ours.encode(["the", "object"])), ours.template
    assert peer("the").input_ids == [*before, *a, *after]
    assert peer("the", "object").input_ids == [*before, *a, *between, *b, *after] and not marks_b
    for role in ("pad", "unk", "cls", "sep", "mask"):
        assert getattr(ours, role) == getattr(peer, f"{role}_token_id")


@pytest.mark.parametrize("family", ["bytelevel", *FAMILIES])
def test_each_family_gives_the_ids_of_transformers_also_once_saved(family, small_tokenizers, tmp_path):
    peer, ours = transformers.AutoTokenizer.from_pretrained(small_tokenizers / family), load(small_tokenizers / family)
    texts = awkward_texts(0) + SCRIPTS
    ours.save(tmp_path / "ours")
    peer.save_pretrained(tmp_path / "theirs")
    for tokenizer in (ours, pickle.loads(pickle.dumps(ours)), load(tmp_path / "ours"), load(tmp_path / "theirs")):
        check_against(peer, tokenizer, texts)
        assert tokenizer.fingerprint == ours.fingerprint
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert type(reloaded) is type(peer) and reloaded(texts, texts) == peer(texts, texts)
    assert "token_type_ids" not in reloaded("a", "b")
    (tmp_path / "bare").mkdir()
    shutil.copy(tmp_path / "ours/tokenizer.json", tmp_path / "bare")
    check_against(peer, load(tmp_path / "bare/tokenizer.json"), texts)
    assert ours.decode(ours.encode(["The object, (not it)."])[0]) == "The object, (not it)."
    unlikely = ["a \U0010ffff b"]
    assert ours.encode(unlikely)[0].tolist() == peer(unlikely, add_special_tokens=False).input_ids[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        pytest.param("answerdotai/ModernBERT-base", marks=pytest.mark.large),
    ],
)
def test_a_published_tokenizer_gives_the_ids_of_transformers_on_real_text(name):
    texts = awkward_texts(1, 2000) + SCRIPTS
    for corpus in ("german/22367-8.txt", "chinese/hongloumeng.txt", "web-jsonl/c4-sample.01.json.gz"):
        texts += [text_of(document)[:4000] for document in read(shared_corpus(corpus))[:5]]
    ours = load(hub_model(name))
    check_against(transformers.AutoTokenizer.from_pretrained(name), ours, texts)
    unused = ("[unused", "madeupword", "<|endoftext|>", "<|padding|>", *ours.names.values())
    assert not any(ours.tokens[index].startswith(unused) for index in ours.ordinary_ids)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("FacebookAI/roberta-base", ["vocab.json", "merges.txt"]),
        ("FacebookAI/xlm-roberta-base", ["sentencepiece.bpe.model"]),
    ],
)
def test_a_published_tokenizers_older_files_give_the_same_tokenizer(name, files, tmp_path):
    for file in (*files, "config.json"):
        shutil.copy(ModelSource(hub_model(name), "init").find(file), tmp_path)
    assert load(tmp_path).fingerprint == load(name).fingerprint


def random_pipeline(backend, rng):
    """Steps and added tokens, some of which look across a space."""
    steps = [normalizers.NFKC(), normalizers.Lowercase(), normalizers.NFD(), normalizers.Replace(Regex(" {2,}"), " ")]
    if rng.random() < 0.5:
        backend.normalizer = normalizers.Sequence(rng.sample(steps, rng.randrange(1, 3)))
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(rng.random() < 0.5, use_regex=rng.random() < 0.9)
    else:
        first = [pre_tokenizers.WhitespaceSplit()] * (rng.random() < 0.8)
        scheme = rng.choice(["always", "always", "first"])
        backend.pre_tokenizer = pre_tokenizers.Sequence([*first, pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    for content in rng.sample(
        ["the object", "it's", "12.", " the", "\nThe", "_", "好。", "(t", "The"], rng.randrange(3)
    ):
        flags = {flag: rng.random() < 0.3 for flag in ("single_word", "lstrip", "rstrip", "normalized")}
        backend.add_tokens([AddedToken(content, **flags)])
    return backend


@pytest.mark.parametrize("family", ["bytelevel", "xlm-roberta"])
def test_the_quick_way_changes_no_id_of_any_pipeline(family, small_tokenizers, tmp_path):
    stored = load(small_tokenizers / family).backend.to_str()
    for seed in range(30):
        rng, texts = random.Random(seed), awkward_texts(seed, 150)
        backend = random_pipeline(tokenizers.Tokenizer.from_str(stored), rng)
        backend.save(str(tmp_path / "tokenizer.json"))
        ours = load(tmp_path)
        expected = [one.ids for one in backend.encode_batch(texts, add_special_tokens=False)]
        assert rows_of(*ours.encode(texts)) == expected, seed

        # Wherever sentences are said to end, a document keeps its ids.
        cuts = [sorted({0, len(text), *rng.choices(range(len(text) + 1), k=2)}) for text in texts]
        split = [[text[a:b] for a, b in itertools.pairwise(own)] for text, own in zip(texts, cuts, strict=True)]
        sentences = pa.array([one for own in split for one in own], pa.large_string())
        firsts = offsets_of(np.array(list(map(len, split))))
        ids, starts = ours.encode_sentences(sentences, firsts)
        assert rows_of(ids, np.diff(starts[firsts])) == rows_of(*ours.encode_corpus(texts)), seed
        assert (np.diff(starts) >= 0).all()


def test_merging_in_arrays_gives_the_librarys_ids():
    """Few letters and random merges, so that pairs overlap, tie within a word, and give one token in two ways."""
    rng, letters = random.Random(0), "".join(map(chr, range(256)))
    for size in (0, 5, 60, 400):
        vocabulary, pairs = {letter: index for index, letter in enumerate("abc")}, {}
        while len(pairs) < size:
            left, right = rng.choices([token for token in vocabulary if len(token) < 5], k=2)
            pairs[left, right] = vocabulary.setdefault(left + right, len(vocabulary))
        ranked = rng.sample(list(pairs), size)
        words = bulk.as_array(["".join(rng.choices("aabc", k=rng.randint(1, merges.LONGEST))) for _ in range(300)])
        model = tokenizers.models.BPE(vocabulary, ranked)
        found = merges.Merges(vocabulary, ranked, letters).encode(*bulk.bytes_of(words), np.uint16)
        assert rows_of(*found) == [[token.id for token in model.tokenize(word)] for word in words.to_pylist()]


def test_many_words_get_the_ids_of_a_few(small_tokenizers, monkeypatch):
    ours, texts = load(small_tokenizers / "modernbert"), [*awkward_texts(0), *SCRIPTS, "x" * 64, "x" * 65, "好" * 30]
    monkeypatch.setattr(bulk, "FEWEST_IN_ARRAYS", 0)
    monkeypatch.setattr(merges, "_WORDS_AT_ONCE", 50)
    expected = [one.ids for one in ours.backend.encode_batch(texts, add_special_tokens=False)]
    assert rows_of(*ours.encode(texts)) == expected and vars(ours)["_merges"]


@pytest.mark.parametrize("family", FAMILIES)
def test_special_tokens_in_a_corpus_are_text(family, small_tokenizers):
    ours = pickle.loads(pickle.dumps(load(small_tokenizers / family)))
    text = "a <s>b</s> <mask> [CLS] [MASK]<pad> <unk>"
    ids = ours.encode_corpus([text])[0]
    assert ours.is_ordinary[ids].all() and ours.decode(ids) == text and ours.mask in ours.encode([text])[0]
    assert next(ours.encode_with_places([text], is_corpus=True)).ids.tolist() == ids.tolist()


def test_words_get_the_space_that_transformers_gives_them(small_tokenizers, tmp_path):
    words, folder = ["The", "object", "(", "it's", "你好"], small_tokenizers / "roberta"
    peer = transformers.AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    ours = (plain := load(folder)).with_prefix_space()
    check_against(peer, ours, awkward_texts(2))
    assert ours.fingerprint == plain.fingerprint and ours.encode(words)[0].tolist() != plain.encode(words)[0].tolist()
    for family in FAMILIES:
        (ours := load(small_tokenizers / family).with_prefix_space()).save(tmp_path / family)
        saved = transformers.AutoTokenizer.from_pretrained(tmp_path / family)
        assert saved(words, is_split_into_words=True).input_ids[1:-1] == ours.encode(words)[0].tolist()
        assert ours.encode(words)[0].tolist() == ours.encode([" ".join(words)])[0].tolist()


def test_a_model_with_one_segment_is_given_no_token_types(vocab, tmp_path):
    load(vocab).save(tmp_path, segments=False)
    (tmp_path / "config.json").write_text('{"model_type": "roberta", "type_vocab_size": 1}')
    assert "token_type_ids" not in transformers.AutoTokenizer.from_pretrained(tmp_path)("a", "b")
    assert load(tmp_path).fingerprint == load(vocab).fingerprint


@pytest.mark.parametrize(
    ("family", "part", "changes", "message"),
    [
        ("roberta", "normalizer", {"type": "NFKC"}, "normalizer.type=NFKC, which RobertaTokenizer .* ignores"),
        ("roberta", "model", {"ignore_merges": True}, "model.ignore_merges=true"),
        ("xlm-roberta", "model", {"unk_id": 0}, "model.unk_id=0"),
        ("xlm-roberta", "normalizer", {"type": "Lowercase"}, "normalizer.type=Lowercase"),
        ("modernbert", "model", {"dropout": 0.1}, "model.dropout=0.1"),
        ("modernbert", "model", {"end_of_word_suffix": "</w>"}, "end_of_word_suffix=</w>"),
        ("modernbert", "post_processor", {"single": [{"Sequence": {"id": "A", "type_id": 0}}]}, "post_processor="),
        ("roberta", "model", {"merges": ["no such"]}, "not a tokenizer"),
    ],
)
def test_what_would_change_the_ids_is_refused_by_name(family, part, changes, message, small_tokenizers, tmp_path):
    load(small_tokenizers / family).save(tmp_path)
    pipeline = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline | {part: (pipeline[part] or {}) | changes}))
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_a_sentencepiece_model_alone_is_read_once_its_class_is_named(small_tokenizers, tmp_path):
    shutil.copy(small_tokenizers / "xlm-roberta/sentencepiece.bpe.model", tmp_path)
    with pytest.raises(UserError, match=r'write ."tokenizer_class": "XLMRobertaTokenizer"'):
        load(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    peer, text = sentencepiece.SentencePieceProcessor(str(tmp_path / "sentencepiece.bpe.model")), "Ｔhe ﬁrst object"
    assert load(tmp_path).encode([text])[0].tolist() == [index + 1 for index in peer.encode(text)]  # after <pad>
    (tmp_path / "sentencepiece.bpe.model").write_text("version https://git-lfs")
    with pytest.raises(UserError, match="not a SentencePiece model"):
        load(tmp_path)


def test_a_bytelevel_vocabulary_is_repeatable_cased_and_loses_nothing(small_tokenizers, tmp_path):
    keys = [f"input={small_tokenizers}/text.jsonl", "kind=bytelevel", "size=900", "workers=1"]
    bertforge("vocab", *keys, f"out={tmp_path}")
    assert contents(tmp_path) == contents(small_tokenizers / "bytelevel")
    ours = load(tmp_path)
    assert len(ours) == 900 and {"ĠThe", "Ġthe", "ĊĠĠĠ"} <= set(ours.tokens) and not ours.missing_bytes
    assert [ours.decode(ours.encode([text])[0]) for text in SCRIPTS] == [text.strip() for text in SCRIPTS]
    assert ours.encode(["the [MASK]"])[0].tolist() == [*ours.encode(["the"])[0], ours.mask]
    for wrong, message in (({"size": 200}, "Use 261 or more"), ({"segment": True}, "segment=true is of no use")):
        with pytest.raises(UserError, match=message):
            vocab_job.run(VocabSettings(["text"], str(tmp_path), kind="bytelevel", **wrong))


@pytest.mark.parametrize("family", FAMILIES)
def test_new_words_become_one_token_each_and_old_ids_stay(family, small_tokenizers, tmp_path):
    base = load(folder := small_tokenizers / family)
    (tmp_path / "text").write_text("They took imatinib, or Imatinib. Not imatinib! 他在北京看书。\n" * 5)
    (tmp_path / "words").write_text("imatinib\nImatinib the\n看书\n")
    for name, given in (("found", {"input": [str(tmp_path / "text")]}), ("told", {"words": str(tmp_path / "words")})):
        vocab_job.run(VocabSettings(out=str(tmp_path / name), extend=str(folder), workers=1, **given))
        grown, peer = load(tmp_path / name), transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        check_against(peer, grown, [*awkward_texts(3, 100), (tmp_path / "text").read_text()])
        assert grown.tokens[: len(base)] == base.tokens and grown.mask == base.mask
        assert grown.encode([" imatinib", " Imatinib"])[1].tolist() == [1, 1]
        assert grown.as_token("看书") in peer.tokenize("，看书。")
        assert rows_of(*grown.encode(["the object"])) == rows_of(*base.encode(["the object"]))
        assert extending.new_ids(base, grown) == list(range(len(base), len(grown)))
        spelling = extending.old_spelling(grown.encode([" imatinib"])[0][0], base, grown)
        assert spelling == base.encode([" imatinib"])[0].tolist()
    other = load(small_tokenizers / FAMILIES[FAMILIES.index(family) - 1])
    assert extending.new_ids(grown, base) is None and extending.new_ids(base, other) is None
