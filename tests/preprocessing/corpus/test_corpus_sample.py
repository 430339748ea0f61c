import gzip
import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from bertforge.preprocessing.corpus import sample, splits
from bertforge.preprocessing.corpus.counts import ReadCounts, TokenBlock
from bertforge.preprocessing.corpus.sample import sample_of
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.readers.documents import id_of
from bertforge.preprocessing.settings import PreprocessSettings, SourceSettings
from support.corpora import prose
from support.s3_server import s3_server


def corpus_of(**sources):
    named = {name: SourceSettings([str(path)]) for name, path in sources.items()}
    return find_corpus(PreprocessSettings(out="out", sources=named))


def lines(count, length=2000):
    rng = random.Random(count)
    return "".join(json.dumps({"id": at, "text": rng.randbytes(length // 2).hex(" ", 3)}) + "\n" for at in range(count))


def read(corpus, scratch):
    """(documents, the sample's figures), with a character for a token."""
    counts = ReadCounts()
    found = [(file.index, one) for file, own in counts.read(WorkItem(corpus.files, scratch)) for one in own]
    files, lengths = np.array([(index, len(document[0])) for index, document in found]).T
    block = TokenBlock(scratch, 0, files, lengths, np.arange(len(files), dtype=np.uint64))
    table = splits.assign_documents([block], corpus, PreprocessSettings(validation_share=0))
    return [document for _, document in found], corpus.statistics(ReadCounts.sum([counts], corpus), table)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_one_large_file_gives_its_start_and_an_estimate_of_the_rest(name, save, tmp_path):
    text = lines(6000).encode()
    small = save(lines(5), "small.jsonl")
    corpus = corpus_of(large=save(gzip.compress(text, 1) if "gz" in name else text, name), small=small)
    documents, figures = read(sample_of(corpus, 2), tmp_path)
    assert 1.9e6 < sum(len(document[0]) for document in documents) < 2.2e6
    assert list(map(id_of, documents)) == [*map(str, range(len(documents) - 5)), *"01234"]
    assert figures["estimated_train_documents"] == pytest.approx(6005, rel=0.04)


def test_files_are_taken_from_all_over_each_source_and_the_same_in_a_store(tmp_path):
    for number in range(240):  # every folder has the same two names
        (path := tmp_path / f"corpus/{'ab'[number >= 200]}/{number // 2:03}/{number % 2}.txt").parent.mkdir(
            exist_ok=True, parents=True
        )
        path.write_text(prose(random.Random(number), 40)[:1000])
    chosen = sample_of(corpus_of(a=tmp_path / "corpus/a", b=tmp_path / "corpus/b"), 0.024)
    assert [file.index for file in chosen.files] == list(range(24))
    assert [int(file.path.parent.name) // 5 for file in chosen.files] == list(range(24))
    assert 6 < Counter(file.path.name for file in chosen.files)["0.txt"] < 18
    with s3_server() as server:
        url = server.upload(tmp_path / "corpus", server.bucket())
        remote = sample_of(corpus_of(a=f"{url}/a", b=f"{url}/b"), 0.024)
    assert [str(file.path)[-11:] for file in remote.files] == [str(file.path)[-11:] for file in chosen.files]


@pytest.mark.parametrize("seed", range(5))
def test_small_and_large_files_give_by_their_share_of_the_text(seed):
    random = np.random.default_rng(seed)
    sections, share = random.choice([0.01, 0.3, 4, 300], 20_000, p=[0.6, 0.3, 0.099, 0.001]), random.uniform(0.1, 0.9)
    taken = np.minimum(sample._pieces(sections, share), sections)
    for size in np.unique(sections):
        assert taken[sections == size].sum() == pytest.approx(share * sections[sections == size].sum(), rel=0.1)


def test_a_terabyte_is_sampled_without_opening_its_files(save):
    corpus = corpus_of(web=save(lines(500), "a.jsonl"))
    (real,) = corpus.files
    absent = replace(real, path=real.path.with_name("absent.jsonl"))
    files = [replace(real if at % 30_000 == 14_999 else absent, index=at) for at in range(90_000)]
    chosen = sample_of(replace(corpus, files=files), 100)
    assert 95e6 < chosen.size < 105e6 and len(chosen.files) > 90


def test_a_sample_as_large_as_the_corpus_is_the_corpus(save):
    corpus = corpus_of(web=save(lines(5), "a.jsonl"))
    whole = sample_of(corpus, 1)
    assert whole.files == corpus.files and whole.lines({}, None) == ["sample_mb=1 takes in the whole corpus"]
