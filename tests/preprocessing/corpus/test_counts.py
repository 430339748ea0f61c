import json
import random
import zipfile

import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing.corpus.counts import ReadCounts
from bertforge.preprocessing.corpus.reading_keys import check_reading_keys
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.settings import CorpusSettings
from support.commands import bertforge
from support.corpora import prose


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def counts_of(path, **keys):
    corpus, counts = find_corpus(CorpusSettings([str(path)], "out", **keys)), ReadCounts()
    check_reading_keys(corpus)
    list(counts.read(WorkItem(corpus.files, path.parent)))
    return ReadCounts.sum([counts], corpus)


def test_the_report_has_the_share_kept_of_every_file_and_each_change(vocab, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    texts = [prose(random.Random(seed)) for seed in range(7)]
    for at, text in enumerate(texts):
        (corpus / f"{at}.txt").write_text(text + " It wasnâ€™t." * (at == 0))
    write_lines(corpus / "more.jsonl", [{"text": f"{text} {text} {text}", "teaser": text} for text in texts])
    run = bertforge("preprocess", f"input={corpus}", f"tokenizer={vocab}", f"out={tmp_path}/out", "workers=1")
    report, share = (tmp_path / "out/report.txt").read_text(), 'more.jsonl: kept 75% of its text; not read: "teaser"'
    assert share in run.stderr and "3 more files kept 100% or more" in run.stderr
    assert "changed: mended the garbled letters of 1 paragraphs (clean.letters=false turns this off)" in report
    listed = report.partition("every file:\n")[2].splitlines()
    assert listed[1:] == [*(f"{at}.txt: kept 100% of its text" for at in range(1, 7)), share]


def test_prose_that_moves_to_another_field_later_on_stops_the_job_unless_the_field_was_named(tmp_path):
    rng = random.Random(0)
    records = [{"text": prose(rng, 1), "full": prose(rng, 9) if at > 200 else None} for at in range(400)]
    path = write_lines(tmp_path / "a.jsonl", records)
    with pytest.raises(UserError, match=r'a.jsonl: it is unclear .*"full" 8\d%, "text" 1\d%.*Set text_field=full'):
        counts_of(path)
    assert 0.1 < counts_of(path, text_field="text").files[0].share < 0.2


def test_the_report_says_how_members_were_read_and_lists_no_file_that_was_passed_over(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in "ab":
            archive.writestr(f"{name}.jsonl", '{"text": "Some words."}\n' * 2)
    assert "read 2 members of archives as format=jsonl encoding=utf-8 text_field=text" in counts_of(tmp_path).lines()
    (site := tmp_path / "site").mkdir()
    (site / "a.html").write_text(f"<html><body><p>{prose(random.Random(0))}</p></body></html>")
    (site / "a.css").write_text("p { margin: 0 }")
    assert counts_of(site, format="html").file_lines() == ["a.html: kept 100% of its text"]


def test_broken_records_lower_the_share(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "abcd efgh ijkl"}\n' * 3 + '{"txet": "abcd efgh ijkl"}\n')
    assert counts_of(path, skip_bad=True).files[0].share == 0.75


@pytest.mark.parametrize("key", [{"text_field": "body"}, {"separator": "tab"}, {"header": "none"}])
def test_a_key_that_no_file_has_a_use_for_is_refused(key, tmp_path):
    (path := tmp_path / "a.txt").write_text("Only plain text.")
    with pytest.raises(UserError, match="{}={} has no effect".format(*next(iter(key.items())))):
        counts_of(path, **key)
