import json
import random

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from bertforge.preprocessing import api
from bertforge.preprocessing.commands import preprocess
from bertforge.preprocessing.corpus import work_items
from bertforge.preprocessing.pipeline import collecting, steps
from bertforge.preprocessing.readers import sections
from bertforge.preprocessing.settings import PreprocessSettings
from support.commands import contents

KEYS = {"dupe_factor": 1, "language": "en", "dedup": "near", "validation_share": 0.1, "workers": 2}


@pytest.fixture(scope="module")
def texts(corpus):
    distinct = [json.loads(line)["text"] for line in corpus.read_text().splitlines()][:60]
    return [*distinct, distinct[3], max(distinct, key=len) + " One more sentence."]


@pytest.fixture(scope="module")
def text_file(texts, tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "texts.jsonl"
    path.write_text("".join(json.dumps({"id": f"d{n}", "text": text}) + "\n" for n, text in enumerate(texts)))
    return path


@pytest.fixture(scope="module")
def expected(text_file, vocab, tmp_path_factory):
    out = tmp_path_factory.mktemp("command")
    preprocess.run(PreprocessSettings([str(text_file)], str(out), tokenizer=str(vocab), **KEYS | {"workers": 1}))
    return contents(out)


def local():
    return beam.Pipeline(FnApiRunner())


def test_one_pipeline_gives_the_commands_bytes_and_shuffles_no_text(text_file, vocab, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "SECTION_CHARACTERS", 10_000)
    monkeypatch.setattr(work_items, "LARGEST_ITEM", 40_000)  # so that the file is cut into chunks
    job = api.ShardJob(input=text_file, tokenizer=vocab, out=tmp_path / "out", **KEYS)
    grouped, group = [], beam.GroupByKey.expand
    monkeypatch.setattr(beam.GroupByKey, "expand", lambda self, keyed: grouped.append(keyed) or group(self, keyed))
    with local() as pipeline:
        tokenized = pipeline | api.Tokenize(job)
        out = tokenized | api.FindNearDuplicates(job) | api.Scatter(job) | api.Gather(job) | api.Publish(job)
        sizes = [keyed | f"size {n}" >> beam.Map(lambda one: len(repr(one))) for n, keyed in enumerate(grouped)]
        assert_that(sizes | beam.Flatten() | beam.Filter(lambda size: size > 10_000), equal_to([]), "small")
        assert_that(out, equal_to([str(tmp_path / "out")]))
    assert len(sizes) > 10 and contents(tmp_path / "out") == expected


@pytest.mark.slow
def test_one_pipeline_on_dask_gives_them_too(text_file, vocab, expected, tmp_path):
    from apache_beam.runners.dask.dask_runner import DaskRunner
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp", "scheduler_port": 0}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster:
        flags = [f"--dask_client_address={cluster.scheduler_address}", "--dask_partition_size=1"]
        pipeline = beam.Pipeline(DaskRunner(), PipelineOptions(flags))
        pipeline | api.Preprocess(api.ShardJob(input=text_file, tokenizer=vocab, out=tmp_path / "out", **KEYS))
        with (result := pipeline.run()).client:
            result.wait_until_finish()
    assert contents(tmp_path / "out") == expected


def test_the_command_resumes_a_pipeline_that_was_cut_short(text_file, vocab, expected, tmp_path, monkeypatch):
    job = api.ShardJob(input=text_file, tokenizer=vocab, out=tmp_path, **KEYS)
    with local() as pipeline:
        pipeline | api.Tokenize(job) | api.FindNearDuplicates(job)
    for finished in ("tokenize", "sketch", "match"):
        monkeypatch.setitem(steps.PLANS, finished, lambda job: pytest.fail("a finished stage was run again"))
    preprocess.run(PreprocessSettings([str(text_file)], str(tmp_path), tokenizer=str(vocab), **KEYS | {"workers": 1}))
    assert contents(tmp_path) == expected


def test_a_pipelines_own_documents_give_the_same_shards_in_any_order(texts, vocab, tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "_FILE_BYTES", 50_000)
    for seed, at_once in enumerate((20_000, 10**9)):
        monkeypatch.setattr(collecting, "SPILLED_AT_ONCE", at_once)
        job = api.ShardJob(tokenizer=vocab, out=tmp_path / str(seed), dupe_factor=1, language="en")
        with local() as pipeline:
            pipeline | beam.Create(random.Random(seed).sample(texts, len(texts))) | api.Preprocess(job)
    assert contents(tmp_path / "0") == contents(tmp_path / "1")
    figures = json.loads((tmp_path / "0/manifest.json").read_text())["corpus"]
    assert (figures["documents"], figures["duplicate_documents"]) == (len(texts), len(texts) - len(set(texts)))


def test_documents_are_read_and_filtered_with_their_ids(tmp_path):
    records = [
        {"id": "a", "url": "", "text": "One line.\n\nAnother."},
        {"id": "b", "url": "http://b.example", "text": "Spam"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "own.py").write_text("def keep(document):\n    return document.text != 'Spam' or 'spam'\n")
    with local() as pipeline:
        documents = pipeline | api.ReadDocuments(sources={"web": {"input": tmp_path / "in.jsonl"}})
        kept, dropped = documents | api.FilterDocuments(filters=f"{tmp_path}/own.py:keep")
        assert_that(kept, equal_to([api.Document("One line.\n\nAnother.", "a", "", "web")]), "kept")
        spam = api.Document("Spam", "b", "http://b.example", "web")
        assert_that(dropped | beam.Map(lambda one: (one.document, one.reason)), equal_to([(spam, "spam")]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seq_length": 128}, "seq_length is not a key here"),
        ({"runner": "dask"}, "runner is not a key here"),
        ({"dupe_factor": "5"}, "dupe_factor is of type str"),
        ({"clean": {"letter": False}}, "clean.letter is not a key here"),
        ({"seq_len": 4}, "seq_len=4 is too small"),
    ],
)
def test_bad_keys_are_refused_before_the_pipeline_runs(keys, message, text_file, vocab, tmp_path):
    with pytest.raises(api.UserError, match=message):
        api.ShardJob(input=text_file, tokenizer=vocab, out=tmp_path, **keys)


def test_a_pipeline_that_cannot_give_shards_fails(text_file, vocab, tmp_path):
    job = api.ShardJob(input=text_file, tokenizer=vocab, out=tmp_path / "out", **KEYS)
    with pytest.raises(api.UserError, match="would ignore these documents"):
        local() | beam.Create(["a text"]) | api.Preprocess(job)
    with pytest.raises(Exception, match="stage screen has not run"), local() as pipeline:
        pipeline | api.Tokenize(job) | api.Scatter(job)
    other = api.ShardJob(tokenizer=vocab, out=tmp_path / "out", scratch=tmp_path / "scratch")
    with pytest.raises(Exception, match="gave the job no text"), local() as pipeline:
        pipeline | beam.Create([]) | api.Preprocess(other)
