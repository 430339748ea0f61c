"""What keeps a large job's results, requests and memory small, tried at a small size."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

from bertforge.files import stores
from bertforge.preprocessing.commands import preprocess
from bertforge.preprocessing.corpus.token_counts import PackedCounts
from bertforge.preprocessing.pickles import load_plain
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.stages import chunk_files, scatter, tokenize
from support.commands import contents
from support.s3_server import s3_server


def test_packed_counts_are_small_and_come_back_whole():
    counts = np.random.default_rng(0).permutation(500_000 // np.arange(1, 250_001))
    counts[7] = 1 << 40
    stored = pickle.dumps(PackedCounts.of(counts))
    assert len(stored) < counts.nbytes / 8 and np.array_equal(load_plain(stored, "a journal"), counts)


def test_merged_files_in_a_store_give_each_bucket_its_chunks_in_order_with_no_empty_request(monkeypatch):
    monkeypatch.setattr(chunk_files, "_MERGED_AT_ONCE", 400)
    rows = [[[1, 2], [], [3], []], [[4], [], [], [5]], [[], [], [6, 7], [8]]]  # by file and by bucket
    schema = pa.schema({"key": pa.int64()})
    batches = [[pa.record_batch([own], schema).serialize().to_pybytes() * bool(own) for own in file] for file in rows]
    offsets = np.cumsum([[0, *map(len, file)] for file in batches], axis=1)
    with s3_server() as server:
        folder = stores.locate(server.bucket(), "scratch")
        files = [folder / f"chunks-{number}" for number in range(3)]
        for path, file in zip(files, batches, strict=True):
            server.put(path, b"".join(file))
        merged = chunk_files.merge(files, offsets, folder / "merged")
        for paths, table, requests in ((files, offsets, 6), ([folder / "merged"], merged[None], 3)):
            server.requests.clear()
            found = [chunk_files.read_chunks(paths, table[:, bucket : bucket + 2], schema) for bucket in range(4)]
            assert [chunks["key"].to_pylist() for chunks in found] == [[1, 2, 4], [], [3, 6, 7], [5, 8]]
            assert len(server.requests) == requests


@pytest.mark.parametrize("bucket_tokens", [3, 150])  # of the first size, some get no chunk
def test_small_blocks_and_merged_chunk_files_change_no_byte(bucket_tokens, vocab, tmp_path, monkeypatch):
    texts = [f"The object {number} is here. It has {number} names." for number in range(bucket_tokens // 5 + 4)]
    for number, text in enumerate(texts):
        (tmp_path / f"{number:02}.jsonl").write_text(json.dumps({"text": text}) + "\n")
    monkeypatch.setattr(scatter, "BUCKET_TOKENS", bucket_tokens)

    def run(name):
        keys = {"tokenizer": str(vocab), "seq_len": [16], "dupe_factor": 2, "workers": 1, "language": "en"}
        preprocess.run(PreprocessSettings([f"{tmp_path}/*.jsonl"], str(tmp_path / name), **keys))
        return contents(tmp_path / name)

    expected, merged = run("usual"), []
    monkeypatch.setattr(tokenize, "BLOCK_BYTES", 200)
    for name, value in {"_MOST_ITEM_TOKENS": 30, "_FEWEST_ITEM_TOKENS": 1, "_MOST_UNMERGED": 2}.items():
        monkeypatch.setattr(scatter, name, value)
    monkeypatch.setattr(scatter, "merge", lambda files, *rest: merged.append(files) or chunk_files.merge(files, *rest))
    assert run("merged") == expected and len(merged) >= 2
