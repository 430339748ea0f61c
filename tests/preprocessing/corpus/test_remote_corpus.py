import bz2
import gzip
import io
import json
import lzma
import random
import shutil
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet
import pytest

from bertforge.files import stores
from bertforge.files.checksums import checked_source
from bertforge.files.errors import StoreError, UserError
from bertforge.files.finding import find_files
from bertforge.files.remote import ranges
from bertforge.preprocessing.corpus import text_sizes
from bertforge.preprocessing.corpus.reading_keys import check_reading_keys
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.settings import CorpusSettings, SourceSettings
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from support.corpora import prose, read
from support.crawls import HTML, response, warc_record, web_page

TREE = [
    "a.txt", "a-b.txt", "a/b.txt", "a/c/d.jsonl", "a/.e.txt", "a/.git/f.txt", "ab/b.txt", "B.txt", "README.md",
    "a/md5sums.txt", "x[1].txt", "x1.txt", "y [2]/größe #?%.txt", ".h/i.txt", "shards/j.txt",
]  # fmt: skip
PARTS = [
    "*",
    "*",
    "**",
    "**",
    "a",
    "a*",
    "*.txt",
    "?.txt",
    ".*",
    "c",
    "[ab]*",
    "x[1].txt",
    "x[!2].txt",
    "y [2]",
    "README.md",
]


@pytest.fixture
def bucket(s3):
    s3.requests.clear()
    s3.faults.clear()
    return s3.bucket()


def names_found(root, given):
    try:
        found = find_files("input", [f"{root}/{one}" for one in given], [stores.locate(f"{root}/out", "out")])
    except UserError as error:
        return str(error).replace(str(root), "")
    return [[str(file).removeprefix(str(root)) for file in files] for files in found]


def test_names_and_globs_find_in_a_store_what_they_find_on_a_disk(s3, bucket, tmp_path):
    for name in TREE:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("Text.")
    s3.upload(tmp_path, bucket)
    s3.put(f"{bucket}/a/", "")  # as a console marks a folder
    draws = random.Random(0)
    cases = [[""], ["a/"], ["ab", "a", "a/b.txt"], ["README.md"], ["x[1].txt"], ["y [2]"], ["**/*.txt"], ["absent"]]
    cases += [["/".join(draws.choices(PARTS, k=draws.randint(1, 3)))] for _ in range(40)]
    on_disk = [names_found(tmp_path, given) for given in cases]
    assert sum(isinstance(one, list) for one in on_disk) > 20
    for given, wanted in zip(cases, on_disk, strict=True):
        assert names_found(bucket, given) == wanted, given


def test_out_is_no_part_of_the_input_and_a_file_is_in_one_source(s3, bucket):
    for name in ("c/a.txt", "c/out/dropped.txt", "c/out2/b.txt"):
        s3.put(f"{bucket}/{name}", "Text.")
    for given in ("c", "c/**/*.txt"):
        corpus = find_corpus(CorpusSettings([f"{bucket}/{given}"], f"{bucket}/c/out/"))
        assert [file.path.key for file in corpus.files] == ["c/a.txt", "c/out2/b.txt"]
    sources = {"one": SourceSettings([f"{bucket}/c"]), "two": SourceSettings([f"{bucket}/c/a.txt"])}
    with pytest.raises(UserError, match="is in the sources one and two"):
        find_corpus(CorpusSettings([], "out", sources))


def test_many_files_take_a_few_requests_and_get_the_sizes_that_they_have_on_a_disk(s3, bucket, tmp_path):
    for number in range(600):
        (tmp_path / f"{number}.txt").write_text("Text. " * (number % 7))
        (tmp_path / f"{number}.txt.gz").write_bytes(gzip.compress(b"Text. " * number))
    remote = find_corpus(CorpusSettings([s3.upload(tmp_path, f"{bucket}/c")], "out"))
    assert sorted(one.method for one in s3.requests) == ["GET"] * 16 + ["HEAD", "LIST", "LIST"]
    local = find_corpus(CorpusSettings([str(tmp_path)], "out"))
    described = [[(one.path.name, one.size, one.text_size) for one in corpus.files] for corpus in (remote, local)]
    assert described[0] == described[1]


def test_large_archives_are_measured_up_to_a_number(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(text_sizes, "_WORTH_MEASURING", 1)
    for number in range(6):
        (tmp_path / f"{number}.gz").write_bytes(gzip.compress(b"x" * 1000 * (number + 1)))
    settings = CorpusSettings([s3.upload(tmp_path, bucket)], "out")
    assert [file.text_size for file in find_corpus(settings).files] == pytest.approx(range(1000, 7000, 1000), abs=1)
    monkeypatch.setattr(text_sizes, "MOST_OPENED_LARGE", 3)
    s3.requests.clear()
    assert find_corpus(settings).text_size() == pytest.approx(21_000, rel=0.2)
    assert sum(one.method == "GET" for one in s3.requests) == 3


def test_a_file_that_is_replaced_after_the_listing_has_another_version_and_is_not_read(s3, bucket):
    settings = CorpusSettings([s3.put(f"{bucket}/a.txt", "The first text.")], "out")
    (first,) = find_corpus(settings).files
    s3.put(f"{bucket}/a.txt", "The later text.")
    assert find_corpus(settings).files[0].version != first.version
    with pytest.raises(StoreError, match="was replaced"):
        read(first.path, skip_bad=True)


def as_table(texts, write):
    write(pa.table({"text": texts}), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def write_arrow(table, sink):
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=500)


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def as_zip(texts):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", json_lines(texts))
    return packed.getvalue()


def as_tar(texts):
    member = tarfile.TarInfo("a.jsonl")
    member.size = len(content := json_lines(texts))
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def as_warc(texts):
    pages = [response(web_page(" ".join(texts[at : at + 20])).encode(), HTML) for at in range(0, len(texts), 20)]
    return b"".join(gzip.compress(warc_record("response", page, at)) for at, page in enumerate(pages))


SAVED = {
    "zip": as_zip,
    "tar.gz": as_tar,
    "warc.gz": as_warc,
    "html": lambda texts: web_page(" ".join(texts)),
    "txt": lambda texts: "\n\n".join(texts).encode("utf-16"),
    "json": lambda texts: json.dumps([{"text": text} for text in texts]).encode(),
    "csv": lambda texts: "\n".join(["id,text", *(f"1,{text}" for text in texts)]).encode(),
    "jsonl": json_lines,
    "jsonl.gz": lambda texts: gzip.compress(json_lines(texts)),
    "jsonl.bz2": lambda texts: bz2.compress(json_lines(texts)),
    "jsonl.xz": lambda texts: lzma.compress(json_lines(texts), preset=0),
    "jsonl.zst": lambda texts: pa.compress(json_lines(texts), "zstd", asbytes=True),
    "parquet": lambda texts: as_table(texts, lambda table, sink: pyarrow.parquet.write_table(table, sink, 500)),
    "arrow": lambda texts: as_table(texts, write_arrow),
}


@pytest.mark.parametrize("ending", SAVED)
def test_a_format_is_read_from_a_failing_store_and_an_outage_is_never_skipped(s3, bucket, save, ending, monkeypatch):
    draws = random.Random(0)
    path = save(
        SAVED[ending]([f"{prose(draws)} Code {draws.randbytes(200).hex()}." for _ in range(700)]), f"a.{ending}"
    )
    monkeypatch.setattr(ranges, "FIRST_BLOCK", 1 << 16)
    (url,), _ = find_files("input", [s3.upload(path, f"{bucket}/{path.name}")])
    s3.requests.clear()
    with s3.failing(kinds=["cut"], when=lambda request: len(s3.requests) == 2):
        assert read(url) == read(path) != []
    assert s3.faults and all(one.range for one in s3.requests)
    last = s3.requests[-1].range
    with s3.failing(kinds=["403"], when=lambda request: request.range == last), pytest.raises(StoreError):
        read(url, skip_bad=True)


@pytest.mark.parametrize(
    ("ending", "keys"),
    [("zip", {"text_field": "text"}), ("tar.gz", {"text_field": "text"}), ("html", {"encoding": "cp1252"})],
)
def test_keys_for_reading_apply_to_pages_and_inside_archives(s3, bucket, ending, keys):
    url = s3.put(f"{bucket}/a.{ending}", SAVED[ending]([prose(random.Random(0), 9)]))
    check_reading_keys(corpus := find_corpus(CorpusSettings([url], "out", **keys)))
    assert (corpus.text_size() > corpus.size) == (ending != "html")


def test_a_tokenizer_is_read_from_a_store_without_the_weights_beside_it(s3, bucket, vocab, tmp_path):
    (shutil.copytree(vocab, tmp_path / "run/model") / "model.safetensors").write_text("Weights.")
    s3.upload(tmp_path, bucket)
    wanted = load_tokenizer(checked_source(str(vocab), "tokenizer")).fingerprint
    for name in ("run", "run/model/", "run/model/vocab.txt"):
        assert load_tokenizer(checked_source(f"{bucket}/{name}", "tokenizer")).fingerprint == wanted
    assert not any("safetensors" in one.url for one in s3.requests)
    for name, cause in (("absent", "no such folder"), ("run/model/model.safetensors", "is a file")):
        with pytest.raises(UserError, match=f"extend={bucket}/{name}:? {cause}"):
            load_tokenizer(checked_source(f"{bucket}/{name}", "extend"))
    # To take it for missing could change the casing.
    with s3.failing(kinds=["500"], when=lambda one: "tokenizer_config" in one.url), pytest.raises(StoreError):
        load_tokenizer(checked_source(f"{bucket}/run", "tokenizer"))
