import gzip
import itertools
import json
import random
import shutil
import subprocess
import time
from collections import Counter
from unittest import mock

import psutil
import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing.commands import preprocess as shard_job
from bertforge.preprocessing.corpus import work_items
from bertforge.preprocessing.execution import journal
from bertforge.preprocessing.pipeline import steps
from bertforge.preprocessing.readers import sections
from bertforge.preprocessing.settings import DaskSettings, PreprocessSettings, SourceSettings
from bertforge.preprocessing.stages import scatter
from support.commands import BERTFORGE, bertforge, contents, environment, error_of, read_rows

pytestmark = pytest.mark.slow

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
    settings = {"seq_len": [24], "dupe_factor": 1, "workers": 1, "validation_share": 0, "language": "en"} | changes
    shard_job.run(PreprocessSettings([str(source)] if source else [], str(out), tokenizer=str(tokenizer), **settings))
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
    monkeypatch.setattr(scatter, "BUCKET_TOKENS", 20_000)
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
    monkeypatch.setattr(scatter, "BUCKET_TOKENS", 50_000)
    expected = contents(preprocess(corpus, tmp_path / "plain", vocab, validation_share=0.05))
    assert str(tmp_path.parent).encode() not in expected["manifest.json"]
    reseeded = contents(preprocess(corpus, tmp_path / "reseeded", vocab, validation_share=0.05, seed=1))
    assert all(expected[name] != reseeded[name] for name in expected if name.endswith(".arrow"))

    (tmp_path / "windows.gz").write_bytes(gzip.compress(corpus.read_text().replace("\n", "\r\n").encode("utf-16")))
    monkeypatch.setattr(sections, "SECTION_CHARACTERS", 10_000)
    monkeypatch.setattr(work_items, "LARGEST_ITEM", 20_000)  # so that it takes several waves
    monkeypatch.setattr(scatter, "_FEWEST_ITEM_TOKENS", 1000)
    monkeypatch.setattr(scatter, "_MOST_ITEM_TOKENS", 30_000)
    saved = contents(preprocess(tmp_path / "windows.gz", tmp_path / "saved", vocab, validation_share=0.05))
    naming_the_file = {name: expected[name] for name in ("report.txt", "dropped/duplicates-exact.jsonl")}
    assert b"encoding=utf-16" in saved["report.txt"] and saved | naming_the_file == expected
    for name, how in {"two": {"workers": 2}, "other": {"runner": "BundleBasedDirectRunner"}}.items():
        monkeypatch.setattr(work_items, "LARGEST_ITEM", 90_000)
        assert contents(preprocess(corpus, tmp_path / name, vocab, validation_share=0.05, **how)) == expected


@pytest.mark.parametrize("weights", [(1, 1), (1, 9), (19, 1)])
def test_weights_are_the_sources_shares_of_the_tokens(weights, numbered, tmp_path):
    owners = write_numbered(tmp_path / "text", random.Random(0), [15] * 100)
    lines = (tmp_path / "text").read_text().splitlines(keepends=True)
    sources = {}
    for name, own, weight in (("a", lines[:80], weights[0]), ("b", lines[80:], weights[1])):
        (tmp_path / name).write_text("".join(own))
        sources[name] = SourceSettings([str(tmp_path / name)], weight)
    rows = read_rows(preprocess(None, tmp_path / "out", numbered, sources=sources, dupe_factor=10)).to_pylist()
    used = Counter(word for row in rows for part in segments(row) for word in words(part))
    share = sum(count for word, count in used.items() if owners[word] < 80) / used.total()
    assert share == pytest.approx(weights[0] / sum(weights), abs=0.015)
    assert used.total() == pytest.approx(10 * len(owners), rel=0.02) and len(used) > 0.9 * len(owners)
    assert sum(row["doc_a"] >> 40 != row["doc_b"] >> 40 for row in rows) < 0.01 * len(rows)


def test_the_report_counts_what_was_left_out_and_warns(vocab, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/README").write_text("About this corpus.")
    (tmp_path / "in/blob").write_bytes(bytes(range(256)))
    texts = [f"Съешь же ещё этих мягких булок, и выпей {n} чашек чаю." for n in range(30)] + [
        "a b\nAll rights kept"
    ] * 6
    (tmp_path / "in/text").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts) + "{oops\n")
    out = preprocess(tmp_path / "in", tmp_path / "out", vocab, skip_bad=True, language="auto")
    for part in (
        *("README files: README", "1 broken records", "1 damaged or unreadable files", "language=ru"),
        *("5 dropped as duplicates", '17% of the documents: "All rights kept"', "tokens are [UNK]"),
        *("strips accents", "83% of the documents are one sentence"),
    ):
        assert part in (out / "report.txt").read_text()


def test_a_disk_that_is_too_small_is_refused_before_any_work(corpus, vocab, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 100_000))
    with pytest.raises(UserError, match=r"needs about 0.00\d+ GB more at out=.*, which has 0.0001 GB free"):
        preprocess(corpus, tmp_path, vocab)
    assert not list(tmp_path.rglob("tokens-*"))
    assert (preprocess(corpus, tmp_path, vocab, check_disk=False) / "manifest.json").exists()


def test_a_users_own_dask_cluster_gives_the_same_bytes(corpus, vocab, tmp_path):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp", "scheduler_port": 0}
    with LocalCluster(n_workers=1, processes=False, **options) as cluster:
        out = preprocess(corpus, tmp_path / "dask", vocab, runner="dask", dask=DaskSettings(cluster.scheduler_address))
    assert contents(out) == contents(preprocess(corpus, tmp_path / "local", vocab))


def test_duplicates_are_dropped_unless_kept_on_purpose(vocab, tmp_path):
    (tmp_path / "text").write_text("the first one\n\nthe second one\n\nThe  First one\n")
    for dedup, documents in ((True, {0, 1}), (False, {0, 1, 2})):
        out = preprocess(tmp_path / "text", tmp_path / str(dedup), vocab, dedup=dedup)
        assert set(read_rows(out)["doc_a"].to_pylist()) == documents
    (tmp_path / "text").write_text("".join(f"text number {n % 40} here\n\n" for n in range(120)))
    out = preprocess(tmp_path / "text", tmp_path / "kept", vocab, dedup=False, validation_share=0.21)
    train, held_out = (
        {n % 40 for n in read_rows(out, split)["doc_a"].to_pylist()} for split in ("train", "validation")
    )
    assert len(held_out) > 5 and not train & held_out


def test_finished_shards_are_never_overwritten(corpus, vocab, numbered, tmp_path):
    out = preprocess(corpus, tmp_path / "out", vocab)
    before = contents(out)
    (tmp_path / "edited").write_text(corpus.read_text().replace("object", "objekt", 1))
    preprocess(corpus, out, vocab)
    for source, tokenizer, changes, message in [
        (corpus, vocab, {"seed": 3}, "seed is 0 there and 3 here"),
        (corpus, vocab, {"seq_len": [24, 48]}, "seq_len is"),
        (corpus, vocab, {"filters": ["c4"]}, r"the filters are \[\] there and \['c4'\] here"),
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


def test_a_job_goes_on_after_each_kill_and_ends_with_the_same_bytes(corpus, vocab, tmp_path):
    (tmp_path / "text").write_bytes(gzip.compress(corpus.read_bytes() * 30, 1))
    job = ["preprocess", f"input={tmp_path}/text", f"tokenizer={vocab}", "dedup=false", "language=en"]
    bertforge(*job, f"out={tmp_path}/unbroken", "workers=1")
    job += [f"out={tmp_path}/out", f"scratch={tmp_path}/scratch"]
    for stage, victim in (("tokenize", "worker"), ("gather", "job")):
        with subprocess.Popen([*BERTFORGE, *job, "workers=2"], env=environment(), stderr=subprocess.PIPE) as process:
            try:
                own, listening, polls = psutil.Process(process.pid), set(), itertools.count()
                while not any(path.stat().st_size for path in tmp_path.glob(f"scratch/*/{stage}/*.journal")):
                    assert process.poll() is None
                    if next(polls) % 5 == 0:  # reading the sockets is slow, and a server lives for seconds
                        listening |= {one.laddr.ip for one in own.net_connections("tcp") if one.status == "LISTEN"}
                    time.sleep(0.02)
                assert not listening
                (own if victim == "job" else own.children()[0]).kill()
                stderr = process.communicate(timeout=60)[1].decode()
            finally:
                process.kill()
        assert ("error: a worker died" if victim == "worker" else "tokenize: resuming after") in stderr
        assert process.returncode and "Traceback" not in stderr
    assert "gather: resuming after" in bertforge(*job, "workers=1").stderr
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken") and not list(tmp_path.glob("scratch/*"))


def test_a_job_that_an_older_release_left_unfinished_starts_afresh(corpus, vocab, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(journal, "FORMAT_VERSION", journal.FORMAT_VERSION - 1)
        patch.setitem(steps.PLANS, "scatter", mock.Mock(side_effect=KeyboardInterrupt))
        preprocess(corpus, tmp_path, vocab)
    caplog.set_level("INFO", "bertforge")
    assert (preprocess(corpus, tmp_path, vocab) / "manifest.json").exists()
    assert "starting afresh" in caplog.text and "resuming" not in caplog.text


def test_a_changed_corpus_does_not_resume_from_the_old_ones_files(corpus, vocab, tmp_path, monkeypatch):
    (path := tmp_path / corpus.name).write_text('{"text": "the first one"}\n{"text": "the second one"}\n')
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(steps.PLANS, "scatter", mock.Mock(side_effect=KeyboardInterrupt))
        preprocess(path, tmp_path / "out", vocab)
    shutil.copy(corpus, path)
    assert contents(preprocess(path, tmp_path / "out", vocab)) == contents(preprocess(corpus, tmp_path / "new", vocab))


def test_hugging_face_datasets_loads_the_shards(shards, tmp_path):
    import datasets

    loaded = datasets.load_dataset(str(shards), cache_dir=tmp_path)
    assert {name: split.to_list() for name, split in loaded.items()} == {
        name: read_rows(shards, name).to_pylist() for name in ("train", "validation")
    }
