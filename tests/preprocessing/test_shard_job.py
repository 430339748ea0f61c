import gzip
import json
import random
import subprocess
import time
from collections import Counter

import psutil
import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing import corpus as corpus_files
from bertforge.preprocessing import shard_job, shuffle, tokenizing
from bertforge.preprocessing.settings import PreprocessSettings
from support.commands import BERTFORGE, bertforge, contents, environment, error_of, read_rows

WORDS = 30_000
FIRST_WORD, STOP, SUFFIX = 7, 5, 6


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """A vocabulary in which word N of a corpus has the id N + 7, so that a row shows where its text came from."""
    folder = tmp_path_factory.mktemp("numbered")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "##x", *(f"Word{n}" for n in range(WORDS))]
    (folder / "vocab.txt").write_text("\n".join(pieces))
    return str(folder)


def write_numbered(path, rng, documents):
    """Returns each word's document."""
    owners, lines = [], []
    for document, sentences in enumerate(documents):
        text = []
        for _ in range(sentences):
            count = rng.choice([1, 3, 8, 50])
            text.append(" ".join(f"Word{len(owners) + n}" + "x" * rng.choice([0, 0, 2]) for n in range(count)) + ".")
            owners += [document] * count
        lines.append(json.dumps({"text": " ".join(text)}))
    path.write_text("\n".join(lines))
    return owners


def preprocess(source, out, tokenizer, **changes):
    settings = {"seq_len": [24], "dupe_factor": 1, "workers": 1, "validation_share": 0} | changes
    shard_job.run(PreprocessSettings([str(source)], str(out), tokenizer=str(tokenizer), **settings))
    return out


def segments(row):
    ids = list(row["input_ids"])
    for position, original in zip(row["masked_positions"], row["masked_ids"], strict=True):
        ids[position] = original
    assert row["word_starts"] == [token != SUFFIX for token in ids]
    return ids[1 : row["b_start"] - 1], ids[row["b_start"] : -1]


def words(ids):
    return [token - FIRST_WORD for token in ids if token >= FIRST_WORD]


def consecutive(numbers):
    return numbers == list(range(numbers[0], numbers[0] + len(numbers))) if numbers else True


@pytest.mark.parametrize("pairs", ["nsp", "sop", "none"])
@pytest.mark.parametrize("seed", range(3))
def test_labels_are_true_and_each_word_is_used_once(pairs, seed, numbered, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "BUCKET_TOKENS", 20_000)
    rng = random.Random(seed)
    owners = write_numbered(tmp_path / "text", rng, [rng.randrange(1, 30) for _ in range(100)])
    seq_len = [12, 24, 70][seed]
    rows = read_rows(preprocess(tmp_path / "text", tmp_path / "out", numbered, pairs=pairs, seq_len=[seq_len]))
    used = Counter()
    for row in rows.to_pylist():
        (a, b), label = segments(row), row["next_sentence_label"]
        assert len(row["input_ids"]) <= seq_len and row["masked_ids"] and a[0] != SUFFIX
        assert {owners[word] for word in words(a)} <= {row["doc_a"]}
        assert {owners[word] for word in words(b)} <= {row["doc_b"]}
        if pairs == "none":
            assert (label, b, row["b_start"]) == (-1, [], len(row["input_ids"]))
        if pairs == "nsp" and label == 1:
            assert row["doc_a"] != row["doc_b"] and consecutive(words(a)) and consecutive(words(b))
        else:
            assert row["doc_a"] == row["doc_b"] and consecutive(words(b + a if label == 1 else a + b))
        used.update(words(a + b))
    assert len(used) >= 0.99 * len(owners) and used.total() <= 1.01 * len(used)
    assert rows["next_sentence_label"].to_numpy().mean() == pytest.approx(-1 if pairs == "none" else 0.5, abs=0.01)


def test_labels_stay_even_when_one_document_outweighs_the_rest(numbered, tmp_path):
    write_numbered(tmp_path / "text", random.Random(0), [400, 10])
    rows = read_rows(preprocess(tmp_path / "text", tmp_path / "out", numbered)).to_pydict()
    assert sum(rows["next_sentence_label"]) / len(rows["doc_a"]) == pytest.approx(0.5, abs=0.01)
    assert rows["next_sentence_label"] == [a != b for a, b in zip(rows["doc_a"], rows["doc_b"], strict=True)]


def test_each_pass_has_fresh_pairs_and_masks(numbered, tmp_path):
    write_numbered(tmp_path / "text", random.Random(0), [20] * 60)
    out = preprocess(tmp_path / "text", tmp_path / "out", numbered, dupe_factor=2, seq_len=[64])
    passes = [read_rows(out, pattern=f"00{number}-*").to_pylist() for number in range(2)]
    first, second = ({word for row in rows for word in words(row["masked_ids"])} for rows in passes)
    assert len(first & second) / len(first) == pytest.approx(0.15, abs=0.03)
    first, second = ({str(segments(row)) for row in rows} for rows in passes)
    assert len(first & second) / len(first) < 0.1


def test_the_bytes_depend_on_the_text_and_seed_and_on_nothing_else(corpus, vocab, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "BUCKET_TOKENS", 50_000)
    expected = contents(preprocess(corpus, tmp_path / "plain", vocab, validation_share=0.05))
    assert str(tmp_path.parent).encode() not in expected["manifest.json"]
    reseeded = contents(preprocess(corpus, tmp_path / "reseeded", vocab, validation_share=0.05, seed=1))
    assert all(expected[name] != reseeded[name] for name in expected if name.endswith(".arrow"))

    (tmp_path / "windows.gz").write_bytes(gzip.compress(corpus.read_text().replace("\n", "\r\n").encode("utf-16")))
    assert contents(preprocess(tmp_path / "windows.gz", tmp_path / "saved", vocab, validation_share=0.05)) == expected
    monkeypatch.setattr(corpus_files, "_LARGEST_ITEM", 90_000)
    monkeypatch.setattr(tokenizing, "_BLOCK_CHARACTERS", 20_000)
    assert contents(preprocess(corpus, tmp_path / "divided", vocab, validation_share=0.05, workers=2)) == expected


def test_duplicates_are_dropped_unless_kept_on_purpose(vocab, tmp_path):
    (tmp_path / "text").write_text("the first one\n\nthe second one\n\nThe  First one\n")
    for dedup, documents in ((True, {0, 1}), (False, {0, 1, 2})):
        out = preprocess(tmp_path / "text", tmp_path / str(dedup), vocab, dedup=dedup)
        assert set(read_rows(out)["doc_a"].to_pylist()) == documents


def test_finished_shards_are_never_overwritten(corpus, vocab, numbered, tmp_path):
    out = preprocess(corpus, tmp_path / "out", vocab)
    before = contents(out)
    (tmp_path / "edited").write_text(corpus.read_text().replace("object", "objekt", 1))
    preprocess(corpus, out, vocab)
    for source, tokenizer, changes, message in [
        (corpus, vocab, {"seed": 3}, "seed is 0 there and 3 here"),
        (corpus, vocab, {"seq_len": [24, 48]}, "seq_len is"),
        (corpus, numbered, {}, "another tokenizer"),
        (tmp_path / "edited", vocab, {}, "other text"),
    ]:
        with pytest.raises(UserError, match=f"different job: .*{message}"):
            preprocess(source, out, tokenizer, **changes)
    with pytest.raises(UserError, match="already holds other files"):
        preprocess(corpus, tmp_path, vocab)
    assert contents(out) == before


def test_a_job_killed_while_publishing_can_be_run_again(corpus, vocab, tmp_path):
    before = contents(preprocess(corpus, tmp_path, vocab))
    (tmp_path / ".partial").mkdir()
    (tmp_path / "manifest.json").rename(tmp_path / ".partial/manifest.json")
    assert contents(preprocess(corpus, tmp_path, vocab)) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file or folder"),
        ("", "is empty"),
        ("\n \n", "holds no text"),
        ("Only one text. It has two sentences.\nAnd a second line.\n", "too few for pairs=nsp"),
        ('{"text": "a b"}\n' * 200_000 + "{oops}\n", "line 200001: not valid JSON"),
    ],
    ids=["missing", "empty", "blank", "one document", "broken line for the second worker"],
)
def test_a_bad_corpus_gets_one_error_and_leaves_nothing(content, message, vocab, tmp_path):
    if content is not None:
        (tmp_path / "text").write_text(content)
    job = [f"input={tmp_path}/text", f"tokenizer={vocab}", f"out={tmp_path}/out", "workers=2"]
    assert message in error_of("preprocess", *job)
    assert not list(tmp_path.glob("out/*"))


def test_a_killed_worker_ends_the_job_with_one_error(corpus, vocab, tmp_path):
    (tmp_path / "text").write_text(corpus.read_text() * 100)
    command = [
        *BERTFORGE,
        "preprocess",
        f"input={tmp_path}/text",
        f"tokenizer={vocab}",
        f"out={tmp_path}/out",
        "workers=2",
    ]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            while not list(tmp_path.glob("out/.partial/tokens-*")):
                assert process.poll() is None
                time.sleep(0.02)
            psutil.Process(process.pid).children()[0].kill()
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 1 and "error: a worker died" in stderr and "Traceback" not in stderr


def test_inspect_shows_statistics_and_decoded_rows(shards):
    printed = bertforge("inspect", f"data={shards}", "rows=2").stdout
    assert "masked_share" in printed and printed.count("[CLS]") == 2
