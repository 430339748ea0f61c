import json

import pytest

from bertforge.files.hub import ModelSource
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.execution import disk
from bertforge.preprocessing.settings import CorpusSettings
from bertforge.preprocessing.tokenizer.loading import load_tokenizer


def test_the_estimate_of_tokens_leaves_out_the_markup_of_many_small_pages(corpus, vocab, tmp_path, monkeypatch):
    text = " ".join(json.loads(corpus.read_text().splitlines()[0])["text"].split()[:100]).replace("<", "")
    for number in range(20):
        page = f"<html><head><script>{'let x = 1;' * 2000}</script></head><body><p>{text}</p></body></html>"
        (tmp_path / f"{number}.html").write_text(page)
    monkeypatch.setattr(disk, "_WORTH_SAMPLING", 100_000)
    tokenizer = load_tokenizer(ModelSource(str(vocab), "tokenizer"))
    estimate = disk.estimate_tokens(find_corpus(CorpusSettings([str(tmp_path)], "unused")), tokenizer, [])
    assert estimate == pytest.approx(20 * len(tokenizer.encode_corpus([text])[0]), rel=0.05)
