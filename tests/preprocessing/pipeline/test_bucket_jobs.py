"""Whole jobs whose input, out and scratch are on an S3 server."""

import gzip
import json
import os
import pickle
import subprocess
from unittest import mock

import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing.commands import preprocess
from bertforge.preprocessing.commands import vocab as vocab_command
from bertforge.preprocessing.pipeline import output, steps
from bertforge.preprocessing.settings import PreprocessSettings, VocabSettings
from support.commands import BERTFORGE, bertforge, contents, environment, read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files(corpus, tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("files"), corpus.read_text().splitlines(keepends=True)
    (folder / "large.jsonl.gz").write_bytes(gzip.compress("".join(lines * 3).encode(), 1))
    (folder / "small.jsonl").write_text("".join(lines[:20]).replace(" the ", " a ", 20))
    return folder


def run(source, out, vocab, **keys):
    keys = {"dupe_factor": 1, "language": "en", "workers": 1} | keys
    preprocess.run(PreprocessSettings([str(source)], str(out), tokenizer=str(vocab), **keys))


def test_a_killed_job_in_a_faulty_store_gives_the_local_shards_and_they_train(s3, files, vocab, tmp_path):
    bucket = s3.bucket()
    s3.upload(files, f"{bucket}/in")
    s3.upload(vocab, f"{bucket}/vocab")
    run(files, tmp_path / "local", vocab, dedup="near", dupe_factor=2, seq_len=[32])
    job = ["preprocess", f"input={bucket}/in", f"tokenizer={bucket}/vocab", "dedup=near", "dupe_factor=2"]
    job += ["language=en", "seq_len=32", "workers=2"]

    def kill_at_the_second_shard(request):
        if request.method == "PUT" and "/out/train/001-" in request.url:
            process.kill()
        return True

    with s3.failing(share=0.05, seed=1, when=kill_at_the_second_shard):
        command = [*BERTFORGE, *job, f"out={bucket}/out"]
        with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
            said = process.communicate(timeout=120)[1]
    assert process.returncode == -9, said
    assert "manifest.json" not in s3.contents(f"{bucket}/out")
    with s3.failing(share=0.05, seed=2):
        said += bertforge(*job, f"out={bucket}/out").stderr
        said += bertforge(*job, f"out={bucket}/dask", f"scratch={bucket}/scratch", "runner=dask").stderr
        training = ["model=tiny", "steps=2", "batch_size=4", "wandb.mode=disabled"]
        bertforge("pretrain", f"data={bucket}/out", f"out={tmp_path}/run", *training)
    assert "scatter: resuming after" in said and s3.faults.total() > 10
    assert s3.contents(f"{bucket}/out") == s3.contents(f"{bucket}/dask") == contents(tmp_path / "local")
    assert not s3.contents(f"{bucket}/scratch") and read_metrics(tmp_path / "run")
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in said


def test_another_jobs_unfinished_shards_are_replaced_and_finished_ones_never(s3, files, vocab, tmp_path, monkeypatch):
    out, small = f"{s3.bucket()}/out", files / "small.jsonl"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output, "write_manifest", mock.Mock(side_effect=KeyboardInterrupt))
        run(small, out, vocab, dupe_factor=2, seq_len=[16, 32])
    assert "32/train/001-00000.arrow" in s3.contents(out)
    run(small, out, vocab, scratch=str(tmp_path / "scratch"))
    run(small, tmp_path / "local", vocab)
    assert s3.contents(out) == contents(tmp_path / "local")
    s3.requests.clear()
    run(small, out, vocab)
    with pytest.raises(UserError, match="different job: seed is 0 there and 1 here"):
        run(small, out, vocab, seed=1)
    assert all("/out/." in request.url for request in s3.requests if request.method == "PUT")
    assert s3.contents(out) == contents(tmp_path / "local")
    s3.put(f"{out}-2/train/mine.txt", "not a job's")
    with pytest.raises(UserError, match="already holds other files"):
        run(small, f"{out}-2", vocab)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_buckets_scratch_is_not_run(s3, files, vocab, tmp_path, monkeypatch):
    out, small = f"{s3.bucket()}/out", files / "small.jsonl"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(steps.PLANS, "scatter", mock.Mock(side_effect=KeyboardInterrupt))
        run(small, out, vocab)
    (marker,) = (name for name in s3.contents(out) if name.endswith(".done"))
    s3.put(f"{out}/{marker}", pickle.dumps(Planted(tmp_path / "ran")))
    with pytest.raises(UserError, match=r"posix.mkdir is not plain data.* is not what this job wrote"):
        run(small, out, vocab)
    assert not (tmp_path / "ran").exists()


def test_a_vocabulary_is_the_same_in_a_bucket(s3, files, tmp_path):
    bucket = s3.bucket()
    s3.upload(files / "small.jsonl", f"{bucket}/small.jsonl")
    vocab_command.run(VocabSettings([str(files / "small.jsonl")], str(tmp_path / "vocab"), size=300, workers=1))
    for _ in range(2):
        vocab_command.run(VocabSettings([f"{bucket}/small.jsonl"], f"{bucket}/vocab", size=300, workers=1))
        assert s3.contents(f"{bucket}/vocab") == contents(tmp_path / "vocab")
    assert json.loads(s3.contents(f"{bucket}/vocab")["tokenizer_config.json"])
