"""The funnel and the dropped documents, with the stage's work done in this process."""

import json
import pickle
import random
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.preprocessing.corpus import splits
from bertforge.preprocessing.corpus.counts import ReadCounts
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.filters.applying import MOST_REASONS, apply_filters
from bertforge.preprocessing.filters.base import Dropped
from bertforge.preprocessing.filters.exclude import exclusion_filters
from bertforge.preprocessing.readers.documents import id_of
from bertforge.preprocessing.report import funnel
from bertforge.preprocessing.report.corpus_report import CorpusReport, report_reading
from bertforge.preprocessing.settings import PreprocessSettings, SourceSettings
from bertforge.preprocessing.stages.tokenize import tokenize
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from support.commands import bertforge
from support.corpora import prose
from support.s3_server import s3_server

QUOTED = "Nobody in the village could say who had painted the old ferry such a loud shade of green."
ADVERT = "Buy now"


@dataclass
class Rule:
    name: str
    judge: object

    def __call__(self, documents, language, notes):
        notes["documents were judged"] += len(documents)
        return [self.judge(document) for document in documents]


def tidy(document):
    if "spam" in document[0]:
        return Dropped("spam", id_of(document))
    document[:] = [line for line in document if line != ADVERT]
    del document.gaps[len(document) :]
    return document


def records(seed):
    """Of each file's 30: 3 are spam, and one each is empty, broken, an advert, quoted, unprintable and a copy."""
    rng = random.Random(seed)
    texts = [f"{prose(rng, 6)}\n{ADVERT}" for _ in range(21)] + [f"spam {prose(rng, 50)}" for _ in range(3)]
    texts += ["", ADVERT, f"{prose(rng)} {QUOTED}", "\u200b", texts[0]]
    lines = [json.dumps({"id": f"{seed}-{at}", "url": f"u/{at}", "text": text}) for at, text in enumerate(texts)]
    return "\n".join([*lines, "{broken", ""])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("funnel")
    for seed in range(10):
        (path := folder / f"{'ab'[seed >= 8]}/part/{seed}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(records(seed))
    (folder / "dev.txt").write_text(QUOTED)
    return folder


@pytest.fixture
def read(folder, vocab, tmp_path):
    def run(filters=None, files_an_item=10, at=folder):
        sources = {name: SourceSettings([f"{at}/{name}"]) for name in "ab"}
        keys = {"skip_bad": True, "exclude": [f"{at}/dev.txt"], "validation_share": 0.1, "pairs": "none"}
        settings = PreprocessSettings(out="out", sources=sources, **keys)
        filters = filters or [Rule("tidy", tidy), *exclusion_filters(settings)]
        corpus, tokenizer = find_corpus(settings), load_tokenizer(ModelSource(str(vocab), "tokenizer"))
        scratch, parts = Path(tempfile.mkdtemp(dir=tmp_path)), []
        for files in (corpus.files[:8], corpus.files[8:]):
            items = [WorkItem(files[at : at + files_an_item], scratch) for at in range(0, len(files), files_an_item)]
            parts += [tokenize(item, tokenizer, 1.0, filters) for item in items]
        table = splits.assign_documents([block for part in parts for block in part.blocks], corpus, settings)
        return CorpusReport(corpus, settings, tokenizer, parts, table, np.ones(2), filters)

    return run


def results(report):
    return report.lines(), report.warnings(), report.statistics(), report.dropped_samples()


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_adds_up(rows):
    """Each total is the one before it less the rows between, in every unit that both have."""
    left, checked = {}, 0
    for row in rows:
        figures = {unit: row[unit] for unit in ("documents", "characters", "tokens") if unit in row}
        if "left" in row:
            assert all(left[unit] == figures[unit] for unit in left.keys() & figures.keys()), row
            left, checked = figures, checked + len(left.keys() & figures.keys())
        else:
            left |= {unit: left[unit] - figure for unit, figure in figures.items()}
    assert checked == 5


def test_the_funnel_has_every_planted_loss_and_adds_up(read):
    report = read()
    for source, files in ((None, 10), (0, 8), (1, 2)):
        rows = {row.label: row for row in report.funnel(source)}
        held_out = rows.pop("held out").documents
        assert {label: row.documents for label, row in rows.items()} == {
            "read": 30 * files,
            "reading: broken records": files,
            "reading: empty documents": files,
            "tidy: spam": 3 * files,
            "tidy: no text left": files,
            "tidy: lines removed": None,
            "exclude: quotes dev.txt": files,
            "kept": 23 * files,
            "no tokens": files,
            "tokenized": 22 * files,
            "duplicates: exact": files,
            "trained on": 21 * files - held_out,
        }
        assert rows["tidy: lines removed"].characters == 22 * files * len("Buynow")
        assert_adds_up(funnel.funnel_entries(report.funnel(source)))
    text = "\n".join(report.lines())
    assert re.search(r"(?s)funnel .*  tidy: spam +-30 +-[\d,]+ +10\.0%\n.*funnel of a.*funnel of b", text)
    assert "tidy: 280 documents were judged" in text and "exclude: dev.txt: 1 texts" in text
    assert not any("takes" in warning for warning in report.warnings())


def test_nothing_depends_on_how_the_work_is_divided_or_where_the_files_lie(read, folder):
    expected = results(read())
    assert results(read(files_an_item=1)) == expected
    with s3_server() as server:
        assert results(read(files_an_item=3, at=server.upload(folder, f"{server.bucket()}/some/where"))) == expected


def test_dropped_documents_say_where_they_are_from_and_why(read, folder):
    report = read()
    files = {name: parsed(text) for name, text in report.dropped_samples().items()}
    sizes = {"tidy-spam": 20, "tidy-no-text-left": 1, "exclude-quotes-dev-txt": 10, "duplicates-exact": 10}
    sizes |= {"reading-broken-records": 10, "reading-empty-documents": 10}
    assert {name.removesuffix(".jsonl"): len(own) for name, own in files.items()} == sizes
    for one in files["tidy-spam.jsonl"]:
        seed, at = map(int, one["id"].split("-"))
        text, source = json.loads(records(seed).split("\n")[at])["text"], "ab"[seed >= 8]
        place = {"source": source, "file": f"{source}/{seed}.jsonl", "id": one["id"], "url": f"u/{at}"}
        why = {"step": "tidy", "reason": "spam", "detail": one["id"]}
        assert one == place | why | {"text": text[:2000], "cut": len(text) > 2000}
    assert [one["id"] for one in files["reading-empty-documents.jsonl"]] == [f"{seed}-24" for seed in range(10)]
    assert {one["id"] for one in files["reading-broken-records.jsonl"]} == {"line 30"}
    assert all(one["detail"] in QUOTED.lower() for one in files["exclude-quotes-dev-txt.jsonl"])
    for seed, one in enumerate(files["duplicates-exact.jsonl"]):
        assert (one["id"], one["kept"]["id"], one["kept"]["file"]) == (f"{seed}-28", f"{seed}-0", one["file"])
        assert one["text"].replace(" .", ".") == prose(random.Random(seed), 6).lower()


def test_a_copy_of_a_near_duplicate_names_the_document_that_was_kept(read):
    report = read()
    near = report.table.originals[report.table.splits == splits.DUPLICATE][1]
    report.table.splits[near], report.table.originals[near] = splits.NEAR_DUPLICATE, 0
    files = {name: parsed(text) for name, text in report.dropped_samples().items()}
    (one,), copy = files["duplicates-near.jsonl"], files["duplicates-exact.jsonl"][1]
    assert (one["id"], copy["id"], one["kept"]["id"], copy["kept"]["id"]) == ("1-0", "1-28", "0-0", "0-0")
    assert one["kept"]["text"] == files["duplicates-exact.jsonl"][0]["text"] != one["text"]
    assert_adds_up(funnel.funnel_entries(report.funnel()))


def test_a_users_reasons_are_bounded_and_make_safe_names(read):
    def wild(document):
        if id_of(document).endswith("-1"):
            return Dropped(
                ["../../up", "..\\..\\UP", "", "差\n\ud800", "x" * 999][int(id_of(document)[0]) % 5], "\ud800"
            )
        return document if id_of(document).endswith("-0") else Dropped(f"score {id_of(document)[::-1]}", "\u2028")

    filters = [Rule("/home/me/my.py:keep", wild)]
    report, divided = read(filters), read(filters, files_an_item=1)
    assert results(report) == results(divided)
    taken = [row for row in report.funnel() if row.step == filters[0].name]
    assert len(taken) == MOST_REASONS + 1 and taken[-1].reason == "other reasons"
    assert_adds_up(funnel.funnel_entries(report.funnel()))
    files = report.dropped_samples()
    assert len(files) == len(taken) + 2 and all(re.fullmatch(r"[a-z0-9][\w-]{,85}\.jsonl", name) for name in files)
    assert all(0 < len(parsed(text.encode().decode())) <= 20 for text in files.values())
    assert all(line.isprintable() for line in report.lines())
    assert "b: /home/me/my.py:keep takes 96.4% of the documents that it is given" in "\n".join(report.warnings())


def counts_after(filters, scratch, **keys):
    corpus, counts = find_corpus(PreprocessSettings(out="out", skip_bad=True, **keys)), ReadCounts()
    list(counts.read(WorkItem(corpus.files, scratch), filters))
    return corpus, ReadCounts.sum([counts], corpus)


def test_a_work_items_result_holds_no_dropped_text(folder, tmp_path):
    sizes = [
        len(pickle.dumps(counts_after(own, tmp_path, input=[f"{folder}/a"])[1])) for own in ([], [Rule("t", tidy)])
    ]
    assert sizes[1] - sizes[0] < 1500


def test_filters_that_leave_nothing_are_named_with_the_funnel(folder, tmp_path):
    filters = [Rule("tidy", tidy), Rule("harsh", lambda one: one if id_of(one) < "8" else Dropped("too late"))]
    with pytest.raises(UserError, match=r"(?s)nothing of input=.*harsh drops 48 of its 56 .*harsh: too late +-48"):
        funnel.check_filters_left_text(*counts_after(filters, tmp_path, input=[f"{folder}/b"]))
    sources = {name: SourceSettings([f"{folder}/{name}"]) for name in "ab"}
    funnel.check_filters_left_text(*counts_after(filters, tmp_path, sources=sources))
    sources["a"].weight = sources["b"].weight = 1
    with pytest.raises(UserError, match=r"nothing of sources.b: harsh"):
        funnel.check_filters_left_text(*counts_after(filters, tmp_path, sources=sources))


def test_vocab_reports_the_funnel_and_a_step_that_takes_most_lines(folder, tmp_path, caplog):
    caplog.set_level("INFO")
    report_reading(*counts_after([Rule("cut", lambda one: [one[0][:3]])], tmp_path, input=[f"{folder}/b"]))
    assert re.search(r"(?s)\nread +60 .*cut: lines removed.*\nkept +56 ", caplog.text)
    assert re.search(r'input: cut takes 9\d\.\d% of the text .*"lines removed"', caplog.text)


def test_a_filter_sees_only_what_the_one_before_it_kept():
    first, second = Rule("a", lambda one: one[1:]), Rule("b", lambda one: Dropped("odd") if len(one) % 2 else one)
    kept, rejected, counts = apply_filters([["x"], ["x", "yy"], ["x", "y y", "z"]], [first, second])
    assert kept == [["y y", "z"]] and [one[:3] for one in rejected] == [
        (["x"], "a", "no text left"),
        (["yy"], "b", "odd"),
    ]
    assert (counts.characters, counts.steps["a"].trimmed, counts.steps["b"].characters) == (3, 2, Counter(odd=2))


def test_the_command_writes_the_funnel_the_dropped_documents_and_a_samples_estimate(folder, vocab, tmp_path):
    keys = f"input={folder}/a", f"exclude={folder}/dev.txt", "sample_mb=0.06", "skip_bad=true", "dupe_factor=1"
    run = bertforge("preprocess", *keys, f"tokenizer={vocab}", f"out={tmp_path}", "workers=1")
    report, manifest = (tmp_path / "report.txt").read_text(), json.loads((tmp_path / "manifest.json").read_text())
    assert report.startswith("THIS IS A SAMPLE") and "from 4 of its 8 files" in report and "only a sample" in run.stderr
    assert "of shards" in report and "exclude: dev.txt: 1 texts" in report
    assert_adds_up(manifest["corpus"]["funnel"]["input"])
    assert manifest["settings"]["sample_mb"] == 0.06 and str(folder) not in json.dumps(manifest)
    assert len(parsed((tmp_path / "dropped/exclude-quotes-dev-txt.jsonl").read_text())) == 4


@pytest.mark.parametrize("command", ["vocab", "preprocess"])
def test_a_command_names_the_filter_that_leaves_nothing(command, folder, vocab, tmp_path):
    keys = [f"input={folder}/b", "skip_bad=true", "filters=[gopher]", "gopher.min_words=9999", "rule_languages=[all]"]
    keys += [f"tokenizer={vocab}"] * (command == "preprocess")
    run = bertforge(command, *keys, f"out={tmp_path}/out", "workers=1", expect=1)
    assert re.search(r"(?s)the filters leave nothing of input=.*gopher drops 56 of its 56.*\nkept +0 ", run.stderr)


def test_the_manifest_has_no_new_entry_unless_a_key_asks_for_it(shards):
    figures = json.loads((shards / "manifest.json").read_text())["corpus"]
    assert not {"funnel", "sample", "near_duplicate_documents"} & figures.keys()
