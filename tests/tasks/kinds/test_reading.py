import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from seqeval.metrics.sequence_labeling import get_entities

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.model.config import Head
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from bertforge.tasks.data import holdout
from bertforge.tasks.kinds import catalogue, entities, squad
from bertforge.tasks.settings import TaskSettings
from support.commands import shared_corpus
from support.task_files import write_csv

GLUE_ROWS = {
    "SST-2": (67349, 872, 1821),
    "MRPC": (3668, 408, 1725),
    "RTE": (2490, 277, 3000),
    "CoLA": (8551, 1043, 1063),
    "STS-B": (5749, 1500, 1379),
    "WNLI": (635, 71, 146),
    "QNLI": (None, 5463, 5463),
}
ROWS = [
    *(
        (folder.lower().replace("-", ""), f"glue/{folder}/{split}.tsv", count)
        for folder, counts in GLUE_ROWS.items()
        for split, count in zip(("train", "dev", "test"), counts, strict=True)
        if count
    ),
    *(
        ("mnli", f"glue-slices/MNLI-tiny/{split}_{kind}matched.tsv", 5)
        for split in ("dev", "test")
        for kind in ("", "mis")
    ),
    *(
        ("mnli", f"glue-slices/MNLI-{name}", count)
        for name, count in [("tiny/train.tsv", 6), ("train/train-48.tsv", 48)]
    ),
    ("mnli", "glue-slices/MNLI-dev-matched/dev.jsonl", 9815),
    *((task, f"glue-slices/{task.upper()}-train/train.json", 8999) for task in ("mnli", "qnli")),
    *((task, f"glue-slices/{task.upper()}-train/train-32.tsv", 32) for task in ("qqp", "qnli")),
    ("qqp", "glue-slices/QQP-train/train-23497-noheader.tsv", 23496),
    *(("squad", f"squad-v1.1/{name}-v1.1.json", count) for name, count in [("dev", 10570), ("train-slice", 11877)]),
    ("squad", "squad-v2.0/dev-half-v2.0.json", 6078),
    *(("ner", f"conll2003/eng.{name}", count) for name, count in [("train", 14041), ("testa", 3250), ("testb", 3453)]),
    *(("ner", f"ud-english-ewt/en_ewt-ud-{name}.conllu", count) for name, count in [("dev", 2001), ("test", 2077)]),
    ("choice", "swag/val.csv", 91),
    ("choice", "codah/full_data.tsv", 2776),
]
REVIEWS = [('It said "fine", then broke.', "bad"), ("Très bien;\nreally.", "good"), ("=1+1 is what it does", "good")]


def read(name, path, labelled=True, **settings):
    return catalogue.make_task(name, TaskSettings(**settings)).read(path, labelled)


@pytest.fixture(scope="module")
def tokenizer(vocab):
    return load_tokenizer(ModelSource(str(vocab), "init"))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "name", "count"), ROWS)
def test_every_published_file_gives_its_rows_and_known_labels(task, name, count):
    path, labelled = shared_corpus(name, "tasks"), not (name.startswith("glue") and "/test" in name)
    data = read(task, path, labelled)
    assert len(data) == count and len(read(task, path, False)) == count
    if "conll2003" in name:
        assert sum(len(one.texts) for one in data.examples) == {14041: 203621, 3250: 51362, 3453: 46435}[count]
    if labelled:
        reader = catalogue.make_task(task, TaskSettings())
        head = reader.new_head(data)
        scores, targets = reader.score(data, reader.trivial(data, head), head), [one.target for one in data.examples]
        if task == "squad":  # "no answer" where that can be right, and else the whole context
            unanswerable = 100 * targets.count(targets[0][:0]) / count
            assert scores["exact_match"] == pytest.approx(unanswerable, abs=0.1) and bool(unanswerable) == (
                "2.0" in name
            )
        elif task in ("stsb", "cola"):  # correlations
            assert scores["pearson" if task == "stsb" else "matthews"] == 0 and len(set(targets)) > 1
        else:
            labels = Counter(tag for tags in targets for tag in tags) if task == "ner" else Counter(targets)
            assert scores["accuracy"] == pytest.approx(100 * max(labels.values()) / labels.total())


@pytest.mark.parametrize("form", ["comma", "semicolon", "tab", "title", "headerless", "jsonl", "json", "parquet"])
def test_a_users_table_reads_the_same_in_every_form(form, tmp_path):
    path, rows = tmp_path / "data", [("ID", "Review Text", "Label"), *((n, *row) for n, row in enumerate(REVIEWS * 3))]
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif "json" in form:
        path.write_text(
            json.dumps(records, indent=1) if form == "json" else "\n".join(map(json.dumps, records)), "utf-16"
        )
    else:
        rows = {"title": [("Survey", "", ""), (), *rows, ("", "", "")], "headerless": rows[1:]}.get(form, rows)
        write_csv(path, rows, {"semicolon": ";", "tab": "\t"}.get(form, ","))
    assert [(*one.texts, one.target) for one in read("classify", path).examples] == REVIEWS * 3


def test_labels_and_numbers_survive_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "a.csv", [("text", "label"), ("a b", "1.0"), ("c d", " 1"), ("e f", "2,5")], ";")
    assert [one.target for one in read("classify", tmp_path / "a.csv").examples] == ["1", "1", "2,5"]
    assert [one.target for one in read("regress", tmp_path / "a.csv").examples] == [1, 1, 2.5]


QUESTION = {
    "context": "It is in Ulm.",
    "question": "Where?",
    "id": "q7",
    "answers": [{"text": "Ulm", "answer_start": 8}],
}


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("sst2", "sentence\tlabel\na b\t1\nc d\ne f\t0\n", "line 3: the row has 1 cells, not 2"),
        ("qqp", "question1\tquestion2\tis_duplicate\na\tb\t1\nc\td 0\ne\tf\t0\n", "line 3: the row has 2 cells"),
        ("sst2", "sentence\tlabel\na b\t1\nc d\t2\n", 'line 3: the label "2" is not known'),
        ("rte", "sentence\tlabel\na b\t1\n", "takes a pair of texts"),
        ("classify", "text,label\na b,-1\nc d,\n", "has no labels.*cannot be trained on or scored"),
        ("classify", "text,label\na b,x\nc d,x\n", "1 distinct labels"),
        ("classify", "id,text\n1,a b\n2,c d\n", "no column is clearly the label"),
        ("regress", 'text,score\na b,1\nc d,"1,234"\n', '"1,234" could be thousands or a fraction. Set decimal='),
        ("squad", "\n" + json.dumps(QUESTION), "line 2: question q7: .* not at answer_start=8. It is at 9"),
        ("squad", '{"data": [{"paragraphs": 3}]}', "line 1: this is not SQuAD's layout"),
        ("ner", "a X O\nb O\nc X O\n", "line 2: the line has 2 columns, not 3"),
        ("ner", "a O\n" * 200 + "b B-LOC\nc I-LOC\nd LOC\n", 'line 203: the tag "LOC" is not known'),
        ("choice", "sent1,ending0,ending1,label\na,b,c,2\n", 'line 2: the label "2" is not known'),
    ],
)
def test_bad_input_is_named_by_file_and_line(task, content, message, tokenizer, tmp_path):
    (path := tmp_path / "data").write_text(content)
    with pytest.raises(UserError, match=f"^{path}.*{message}"):
        reader = catalogue.make_task(task, TaskSettings())
        head = reader.new_head(data := reader.read(path, True))
        reader.encode(data, Head(head.kind, head.labels, max_len=32), tokenizer)


def test_a_label_that_occurs_once_is_pointed_out(tmp_path, caplog):
    write_csv(tmp_path / "data.csv", [("text", "label"), *REVIEWS * 2, ("It broke.", "bad."), ("It works.", "Good")])
    reader = catalogue.make_task("classify", TaskSettings())
    assert reader.new_head(reader.read(tmp_path / "data.csv", True)).labels == ("bad", "bad.", "good")
    assert 'only one example has the label "bad.". ' in caplog.text


def test_a_bare_vocabulary_with_a_stray_capital_is_not_guessed_at(vocab, tmp_path):
    (tmp_path / "vocab.txt").write_text((vocab / "vocab.txt").read_text() + "COVID\n")
    with pytest.raises(UserError, match=r"vocab\.txt: its casing is unclear.*do_lower_case"):
        load_tokenizer(ModelSource(str(tmp_path), "init"))
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert load_tokenizer(ModelSource(str(tmp_path), "init")).normalization["do_lower_case"]


def test_a_held_out_set_keeps_the_classes_shares_or_whole_groups(tmp_path):
    write_csv(
        tmp_path / "a.csv", [("text", "label", "who"), *((f"a {n % 190}", "xy"[n >= 180], n // 7) for n in range(200))]
    )
    train, dev = holdout.hold_out(read("classify", tmp_path / "a.csv"), 0.1)
    assert Counter(one.target for one in dev.examples) == {"x": 18, "y": 2} and len(train) == 180
    twins = [one.number for one in dev.examples if not 12 <= one.number < 192]
    assert holdout.also_in(train, dev) == twins != []
    grouped = catalogue.make_task("classify", TaskSettings(), "who").read(tmp_path / "a.csv", True)
    train, dev = ({one.group for one in part.examples} for part in holdout.hold_out(grouped, 0.1))
    assert len(dev) == 3 and not train & dev


@pytest.mark.parametrize("seed", range(5))
def test_entities_are_those_of_conlleval_in_any_scheme(seed):
    tags = random.Random(seed).choices(["O", *(f"{mark}-{kind}" for mark in "BIIES" for kind in ("LOC", "PER"))], k=500)
    expected = [(kind, start, last + 1) for kind, start, last in get_entities(tags)]
    assert entities.entities(tags) == expected == entities.entities(entities.as_iob2(tags))


@pytest.mark.parametrize(
    ("predicted", "answers", "expected"),
    [
        ("The  Cat,", ["a dog", "cat"], (1, 1)),
        ("cat cat sat", ["the cat sat down here"], (4 / 7, 0)),
        ("", ["cat"], (0, 0)),
        ("cat", [], (0, 0)),
        ("", [], (1, 1)),
    ],
)
def test_answers_are_scored_by_squads_rules(predicted, answers, expected):
    assert squad.answer_scores(predicted, answers) == pytest.approx(expected)
