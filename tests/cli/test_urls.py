import logging
import os
from unittest.mock import patch

import pytest

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.dispatch import checked_settings, dispatch
from bertforge.cli.sweep import Sweep
from bertforge.files.errors import UserError

CORPUS = "preprocess input=text tokenizer=vocab out=shards"


@pytest.fixture
def refusal(s3, tmp_path, monkeypatch):
    """The error of a command line, which must have sent nothing and written nothing."""
    monkeypatch.chdir(tmp_path)
    for name in ("handlers", "propagate", "level"):  # which the command sets
        monkeypatch.setattr(logging.getLogger("bertforge"), name, getattr(logging.getLogger("bertforge"), name))

    def run(line):
        before = os.listdir()
        with patch.dict(os.environ), pytest.raises(UserError) as caught:
            dispatch(line.split(), rank=0)
        assert not s3.requests and os.listdir() == before
        return str(caught.value)

    return run


def test_urls_need_no_quotes():
    urls = ["s3://b/year=2024/**/[0-4]?.warc.gz", "hf://datasets/a/b@refs/convert/parquet/é x/*.parquet", "s3://b/a#%+"]
    for url in urls:
        assert checked_settings("vocab", [f"input={url}", "out=s3://b/vocab"]).input == [url]
        assert checked_settings("vocab", [f"sources.web.input={url}", "out=o"]).sources["web"].input == [url]
    assert checked_settings("vocab", [f"input=[{','.join(urls)}]", "out=o"]).input == urls


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (f"{CORPUS} {key}=s3://b/x", key)
        for key in ("input", "out", "scratch", "tokenizer", "exclude", "sources.a.input")
    ]
    + [
        ("vocab input=[text,hf://datasets/a/b] out=o", "input"),
        ("vocab -m input=s3://b/x size=99,100 out=o", "input"),
        ("pretrain data=s3://b/x out=o", "data"),
        ("inspect data=s3://b/x", "data"),
    ],
)
def test_offline_refuses_a_url(refusal, line, key):
    assert f"offline=true allows no connection, and {key} is a URL" in refusal(f"{line} offline=true")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pretrain data=shards out=s3://b/run", "out takes no URL in `bertforge pretrain`"),
        ("pretrain -m data=shards seed=1,2 out=s3://b/run", "out takes no URL"),
        ("pretrain data=shards out=run init=s3://b/model", "init takes no URL"),
        ("report s3://b/run out=page.html", "runs takes no URL"),
        ("evaluate init=model data=s3://b/test.csv", "only with task=mlm"),
        (f"{CORPUS} -m seed=1,2 hydra.sweep.dir=s3://b/x", "hydra.sweep.dir takes no URL"),
        (f"{CORPUS} out=hf://datasets/a/b", "the Hub is only read"),
        (f"{CORPUS} input=https://example.invalid/a.txt", "https:// is not supported"),
        (f"{CORPUS} input=simplecache::s3://b/x", "is not supported"),
        (f"{CORPUS} input=s3:///x", "names no bucket"),
        (f"{CORPUS} input=hf://datasets/name", "names no data set"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(refusal, line, cause):
    assert cause in refusal(line)


@pytest.mark.parametrize(
    "words",
    [
        "input=s3://KEY:hush@b/x",
        "input=[text,s3://KEY:hu/sh+,hush@b/x]",
        "tokenizer=hf://hush@datasets/a/b",
        "out=s3://b/x?X-Amz-Credential=hush&X-Amz-Signature=hush",
        "input=https://example.invalid/x?sig=hush",
        "s3://KEY:hush@b/x",
        "s3://b/x?token=hush",
        "seed=s3://KEY:hush@b/x",
        "input=s3://KEY:hush@b/x --cfg job",
        "--config-name=job.yaml --cfg job",
        "out=${oc.env:PLACE}",
    ],
)
def test_a_url_with_a_credential_is_refused_and_not_repeated(refusal, words, tmp_path, monkeypatch):
    (tmp_path / "job.yaml").write_text("scratch: s3://KEY:hush@b/x\n")
    monkeypatch.setenv("PLACE", "s3://KEY:hush@b/x")
    error = refusal(f"{CORPUS} {words}")
    assert "a user, a password or a signature" in error and "hush" not in error


def test_text_and_addresses_are_not_taken_for_files():
    text = "ftp://anonymous@example.invalid is a [MASK]."
    assert checked_settings("fill-mask", ["init=model", f"text={text}"]).text in (text, [text])
    assert checked_settings("vocab", ["input=a", "out=o", "dask.address=tcp://127.0.0.1:1"]).dask.address


def test_a_sweep_into_a_store_keeps_its_logs_on_the_disk():
    sweep = Sweep("vocab", parse_arguments(["-m", "input=s3://b/x", "size=99,100", "out=s3://b/vocab"]))
    assert [job.arguments.overrides["out"] for job in sweep.jobs] == ["s3://b/vocab/size=99", "s3://b/vocab/size=100"]
    assert sweep.folder.startswith("multirun/")
