"""Which columns a task takes from a user's table, and what it makes of their labels."""

import json
import random

import numpy as np
import pandas
import pytest
from sklearn import metrics as peer

from bertforge.files.errors import UnclearError, UserError
from bertforge.model.config import Head
from bertforge.tasks.data import holdout
from bertforge.tasks.kinds import catalogue, metrics
from bertforge.tasks.settings import TaskSettings
from support.corpora import prose
from support.task_files import write_csv

TEXTS = [prose(random.Random(seed), 2) for seed in range(24)]
OTHERS = [prose(random.Random(-seed), 1) for seed in range(1, 25)]
MOODS = ["glad", "sad"] * 12


@pytest.fixture
def table(tmp_path):
    def write(separator=",", name="a.csv", **columns):
        cycled = ([own[at % len(own)] for at in range(24)] for own in columns.values())
        write_csv(tmp_path / name, [list(columns), *zip(*cycled, strict=True)], separator)
        return tmp_path / name

    return write


def read(task, path, labelled=True, tuned=None, **keys):
    return catalogue.make_task(task, TaskSettings(**keys), tuned=tuned).read(path, labelled)


def rows(data):
    return [(*example.texts, example.target) for example in data.examples]


def targets(data, count=None):
    return [example.target for example in data.examples[:count]]


CLEAN = list(zip(TEXTS, MOODS, strict=True))


@pytest.mark.parametrize(
    "more",
    [
        {"text": range(500, 524)},
        {"review": [f"r{at}" for at in range(24)], "by": ["Io Marsh", "Abe Low", "Una Birch"] * 8, "label": None},
        {"split": ["train", "train", "test"], "lang": ["en"], "url": [f"http://a.b/{at}" for at in range(24)]},
    ],
)
def test_what_a_column_holds_outranks_its_name(more, table):
    label = "label" if more.pop("label", False) is None else "mood"
    assert rows(read("classify", table(**more, said=TEXTS, **{label: MOODS}))) == CLEAN


@pytest.mark.parametrize(
    ("more", "names", "key"),
    [
        ({"topic": ["sea", "sky", "sand"], "sentiment": MOODS}, '"topic", "sentiment"', {"label_column": "sentiment"}),
        ({"category": ["sea", "sky", "sand"], "mood": MOODS}, '"category", "mood"', {"label_column": "mood"}),
        ({"label": range(24), "mood": MOODS}, '"label", "mood"', {"label_column": "3"}),
        ({"headline": OTHERS, "label": MOODS}, '"text", "headline"', {"text_column": "text"}),
    ],
)
def test_two_candidates_are_named_and_a_key_settles_it(more, names, key, table):
    path = table(text=TEXTS, **more)
    with pytest.raises(UnclearError, match=f"{names}. Set {next(iter(key))}="):
        read("classify", path, skip_bad=True)
    assert rows(read("classify", path, **key)) == CLEAN


def test_a_pair_is_kept_and_columns_can_be_joined(table):
    path = table(claim=OTHERS, evidence=TEXTS, verdict=MOODS)
    assert rows(read("classify", path)) == list(zip(OTHERS, TEXTS, MOODS, strict=True))
    assert rows(read("classify", path, text_column="claim+evidence"))[0] == (f"{OTHERS[0]} {TEXTS[0]}", "glad")


def test_a_file_sorted_by_its_label_is_judged_by_all_of_it(tmp_path):
    write_csv(
        path := tmp_path / "a.csv",
        [("said", "mood"), *((f"{TEXTS[at % 24]} {at}", "xy"[at > 900]) for at in range(999))],
    )
    assert read("classify", path).label_column == "mood"


@pytest.mark.parametrize(
    ("above", "passed_over"),
    [
        ([("Survey", "Harbour visitors"), ("Saved", "2031-05-06"), (), ("text", "label")], 2),
        ([("Note", "These were typed in by two of our people"), ("text", "label")], 1),
        ([("Wortlaut", "Urteil")], 0),
        ([("Your comment", "How do you feel about it now?")], 0),
        ([], 0),
    ],
)
def test_a_header_is_told_from_the_rows_by_what_they_hold(above, passed_over, tmp_path):
    write_csv(path := tmp_path / "a.csv", [*above, *CLEAN])
    assert rows(data := read("classify", path)) == CLEAN and data.left_out.total() == passed_over


def test_a_form_with_questions_for_names_has_a_header(tmp_path):
    names = ("Submitted", "Tell us how the crossing went for you", "Did you enjoy it on the whole?")
    write_csv(path := tmp_path / "a.csv", [names, *((f"6/5/2031 9:{at:02}", *row) for at, row in enumerate(CLEAN))])
    assert rows(read("classify", path)) == CLEAN


def test_a_first_row_that_could_be_either_is_asked_about(tmp_path):
    write_csv(path := tmp_path / "a.csv", [("Never again", "furious"), *CLEAN])
    with pytest.raises(UnclearError, match=r"line 1: .* Set header=1 or header=none"):
        read("classify", path)
    assert rows(read("classify", path, header="1")) == rows(read("classify", path, header="none"))[1:] == CLEAN


@pytest.mark.parametrize("separator", "\t,")
def test_rs_row_names_have_no_place_in_the_header(separator, save):
    lines = [["said", "mood"], *([str(at), *row] for at, row in enumerate(CLEAN, 1))]
    path = save("".join(separator.join(f'"{cell}"' for cell in line) + "\n" for line in lines), "a.txt")
    assert rows(data := read("classify", path)) == CLEAN and data.label_column == "mood"


def test_an_empty_text_is_a_row(save):
    path = save(pandas.DataFrame({"text": [TEXTS[0], None, TEXTS[1], ""]}).to_csv(index=False), "a.csv")
    assert rows(read("classify", path, labelled=False)) == [(text, None) for text in (TEXTS[0], "", TEXTS[1], "")]


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        (["0", "1", "2", "-1"], "012"),
        (["1", "2", "N/A", "nan", "", "NULL", "None", "-1.0"], "12"),
        (["x", "y", "-1", "?"], "xy"),
        (["-1", "1"], ["-1", "1"]),
        (["-1", "0", "1"], ["-1", "0", "1"]),
        (["-2", "-1", "2"], ["-2", "-1", "2"]),
        (["None", "mild", "NA"], ["mild", "None"]),
        (["+", "-"], "+-"),
    ],
)
def test_missing_labels_are_left_out_and_counted(labels, kept, table):
    task = catalogue.make_task("classify", TaskSettings())
    data = task.read(table(text=TEXTS, label=labels), True)
    assert task.new_head(data).labels == tuple(kept)
    assert len(data) == 24 * len(kept) // len(labels) == 24 - data.left_out.total()


def test_a_key_settles_what_is_missing(table):
    path = table(text=TEXTS, label=[*"01" * 11, "-1", "NA"])
    with pytest.raises(UnclearError, match=r"missing_labels=\[-1\]"):
        read("classify", path)
    assert set(targets(read("classify", path, missing_labels=["-1"]))) == {"0", "1", "NA"}
    assert len(read("classify", path, missing_labels=[])) == 24


def test_a_dev_file_goes_by_the_training_files_labels_and_columns(table):
    task = catalogue.make_task("classify", TaskSettings())
    task.read(table(said=TEXTS, mood=["-1", "1"]), True)
    assert targets(task.read(table(name="b.csv", other=OTHERS, said=TEXTS, mood=["-1"]), True)) == ["-1"] * 24
    with pytest.raises(UserError, match='has no labels, only "-1"'):
        read("classify", table(text=TEXTS, label=["-1"]), tuned=Head("sequence", ("0", "1")))


@pytest.mark.parametrize(
    ("cells", "separator", "numbers"),
    [
        (["3.400", "12,25", "70"], ";", [3400, 12.25, 70]),
        (["0,125", "2,500"], "\t", [0.125, 2.5]),
        (["1,250", "3,000"], ";", [1.25, 3]),
        (["3,400", "12.25", "1,000,000"], ",", [3400, 12.25, 1e6]),
        (["1.250", "3.000", "2"], ",", [1.25, 3, 2]),
        (["1 200,5", "−3", "1e2"], ";", [1200.5, -3, 100]),
        (["$1,200.50", "$3"], ",", [1200.5, 3]),
        (["45%", "0.5"], ",", [0.45, 0.5]),
        (["-1", "0.5", "1"], ",", [-1, 0.5, 1]),
        (["-1", "4", "NA", "2.5"], ",", [4, 2.5]),
    ],
)
def test_numbers_are_read_as_their_column_writes_them(cells, separator, numbers, table):
    assert targets(read("regress", table(separator, text=TEXTS, value=cells)), len(numbers)) == numbers


def test_numbers_that_could_be_thousands_are_asked_about(table, save):
    path = table(";", text=TEXTS, value=["1.200", "950"])
    with pytest.raises(UnclearError, match="Set decimal=point or decimal=comma"):
        read("regress", path)
    assert [targets(read("regress", path, decimal=mark), 1) for mark in ("point", "comma")] == [[1.2], [1200]]
    native = save(
        json.dumps([{"text": text, "value": value} for text, value in zip(TEXTS, (1.125, 950), strict=False)])
    )
    assert targets(read("regress", native)) == [1.125, 950]


SETS = [("sea", "sky"), (), ("sand",), ("sand", "sea", "sky")]
NAMES = ["sand", "sea", "sky"]
HOT = [[int(name in own) for name in NAMES] for own in SETS]


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        *(({"tags": list(map(mark.join, SETS))}, {}) for mark in (";", "|", ", ")),
        *(({"about": [str(kind(own)) for own in SETS]}, {}) for kind in (list, np.array)),
        ({"labels": HOT}, {"label_names": NAMES}),
        ({"labels": [" ".join(map(str, own)) for own in HOT]}, {"label_names": NAMES}),
        ({"labels": [[NAMES.index(name) for name in own] for own in SETS]}, {"label_names": NAMES}),
        ({"id": range(24), **dict(zip(NAMES, zip(*HOT, strict=True), strict=True))}, {}),
        (
            {"old": [0, 1], **{name: ["x" * (name in own) for own in SETS] for name in NAMES}},
            {"label_column": "sand+sea+sky"},
        ),
    ],
)
def test_several_labels_are_read_in_every_form(columns, keys, table):
    task = catalogue.make_task("multilabel", TaskSettings(**keys))
    data = task.read(table(text=TEXTS, **columns), True)
    assert targets(data) == SETS * 6 and task.new_head(data).labels == tuple(NAMES)
    assert targets(task.read(table(name="dev.csv", text=OTHERS, **columns), True)) == SETS * 6


def test_a_stray_value_among_flags_is_an_error_and_costs_no_column(table):
    with pytest.raises(UserError, match='line 25: "sky" is "maybe"'):
        read("multilabel", table(text=TEXTS, sand=[0, 1], sea=[1, 0, 0], sky=[0] * 23 + ["maybe"]))


def test_a_null_is_no_empty_list_of_labels(save):
    path = save("\n".join(json.dumps({"text": TEXTS[0], "labels": own}) for own in [*SETS, None]))
    assert targets(data := read("multilabel", path)) == SETS and data.left_out == {"rows with no label": 1}
    with pytest.raises(UserError, match=r"line 1: .*Use task=multilabel"):
        read("classify", path)


@pytest.mark.parametrize(
    ("labels", "warns"), [(HOT, True), (["sea;sky", "sea"], True), (["Oslo, Norway", "Ulm"], False)]
)
def test_combinations_as_classes_get_a_warning(labels, warns, table, caplog):
    task = catalogue.make_task("classify", TaskSettings())
    task.new_head(task.read(table(text=TEXTS, label=labels), True))
    assert ("Use task=multilabel" in caplog.text) == warns


def test_too_many_classes_are_refused_with_the_limit(tmp_path):
    write_csv(
        path := tmp_path / "a.csv", [("text", "label"), *(("some few words", f"c{at // 2}") for at in range(20_002))]
    )
    task = catalogue.make_task("classify", TaskSettings())
    with pytest.raises(UserError, match="10,001 distinct labels, over the limit of 10,000"):
        task.new_head(task.read(path, True))


@pytest.mark.parametrize("seed", range(5))
def test_scores_are_those_of_scikit_learn(seed):
    rng, labels = np.random.default_rng(seed), list("abcde")
    gold, predicted = rng.integers(0, 4, (2, 60))
    ours = metrics.class_scores(gold, predicted, rng.random(60), labels)
    assert ours["matthews"] == pytest.approx(100 * peer.matthews_corrcoef(gold, predicted))
    assert ours["f1"] == pytest.approx(100 * peer.f1_score(gold, predicted, average="macro"))
    assert ours["classes"]["b"]["recall"] == pytest.approx(100 * peer.recall_score(gold, predicted, average=None)[1])

    gold, predicted = rng.random((2, 60, 5)) < 0.3
    ours = metrics.multilabel_scores(list(map(np.flatnonzero, gold)), map(np.flatnonzero, predicted), labels)
    for average in ("micro", "macro"):
        assert ours[f"{average}_f1"] == pytest.approx(100 * peer.f1_score(gold, predicted, average=average))
    assert ours["accuracy"] == pytest.approx(100 * peer.accuracy_score(gold, predicted))


ENDINGS = ["to the pier", "up the hill", "back to bed"]


def ending_columns(*names):
    return {name: [ending] for name, ending in zip(names, ENDINGS, strict=True)}


@pytest.mark.parametrize(
    "columns",
    [
        ending_columns("A", "B", "C") | {"answer": "AB"},
        ending_columns("choice1", "choice2", "choice3") | {"answer": [1, 2]},
        ending_columns("choice1", "choice2", "choice3") | {"label": [0, 1]},
        ending_columns("ending0", "ending1", "ending2") | {"label": [0, 1, -1]},
        ending_columns("option_a", "option_b", "option_c") | {"correct": ENDINGS[:2]},
        {"choices": [ENDINGS], "answer": [0, 1]},
        {"choices": [{"text": ENDINGS, "label": [*"ABC"]}], "answerKey": "AB"},
    ],
)
def test_a_choice_has_its_context_its_question_and_the_right_ending(columns, table):
    data = read("choice", table(story=TEXTS, question=["Where to?"], **columns))
    assert rows(data)[:2] == [(f"{TEXTS[at]} Where to?", *ENDINGS, at) for at in range(2)]


def test_a_choice_asks_what_it_cannot_tell(table):
    path = table(question=TEXTS, choices=[ENDINGS], answer=[1, 2])
    with pytest.raises(UnclearError, match="Set answers_from=0 or answers_from=1"):
        read("choice", path)
    assert targets(read("choice", path, answers_from=1), 2) == [0, 1]
    path = table(background=OTHERS, question=TEXTS, choices=[ENDINGS], answer="AB")
    with pytest.raises(UnclearError, match='"question", "background" make the prompt'):
        read("choice", path)
    assert (
        rows(read("choice", path, text_column="background", pair_column="question"))[0][0] == f"{OTHERS[0]} {TEXTS[0]}"
    )


CONTEXT = "The ferry left Ulm at nine."


@pytest.mark.parametrize(
    "answers",
    [
        {"Answers": [json.dumps([{"Text": "Ulm", "answer_start": 15}])]},
        {"answers": [{"text": ["Ulm"], "answer_start": [15]}]},
        {"answers": [{"text": np.array(["Ulm"], object), "answer_start": np.array([15], np.int32)}]},
        {"answer_text": ["Ulm"], "answer_start": [15.0]},
        {"answer": ["Ulm"]},
    ],
)
def test_questions_are_read_from_a_table(answers, table):
    data = read("squad", table(Question=["From where?"], CONTEXT=[CONTEXT], **answers))
    assert rows(data) == [("From where?", CONTEXT, ((15, "Ulm"),))] * 24
    assert [len(part) for part in holdout.hold_out(data, 0.25)] == [18, 6], "though they have one context"


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl"])
def test_what_is_invisible_in_a_context_stays_so_that_offsets_hold(name, save):
    frame = pandas.DataFrame(
        {"question": ["From where?"] * 2, "context": f" \ufeff{CONTEXT}", "answer": "Ulm", "answer_start": 17}
    )
    content = (
        frame.to_csv()
        if name == "a.csv"
        else frame.to_json(orient="records", lines=name == "a.jsonl", force_ascii=False)
    )
    assert targets(read("squad", save(content.encode("utf-8-sig"), name))) == [((17, "Ulm"),)] * 2


def test_a_bad_question_costs_no_other(save):
    def question(at):
        return {"id": f"q{at}", "question": "From where?", "answers": [{"text": "Ulm", "answer_start": 15 + (at == 4)}]}

    paragraphs = [{"context": CONTEXT, "qas": [*map(question, range(at, at + 3))]} for at in (0, 3, 6)]
    data = read("squad", save(json.dumps({"data": [{"title": "Boats", "paragraphs": paragraphs}]})), skip_bad=True)
    assert [example.details["id"] for example in data.examples] == [f"q{at}" for at in range(9) if at != 4]
    assert data.skipped == [4]


def test_the_lists_of_a_json_document_are_its_splits(save):
    records = [{"text": text, "label": mood} for text, mood in CLEAN]
    path = save(json.dumps({"test": records[:4], "train": records[4:20], "validation": records[20:]}))
    task = catalogue.make_task("classify", TaskSettings())
    found = [rows(catalogue.split_file(path, "classify", (split,)).read(task)) for split in ("test", "train", "dev")]
    assert found == [CLEAN[:4], CLEAN[4:20], CLEAN[20:]]


@pytest.mark.parametrize(
    ("task", "key"),
    [
        ("classify", {"decimal": "comma"}),
        ("regress", {"label_names": ["a"]}),
        ("ner", {"pair_column": "b"}),
        ("squad", {"missing_labels": []}),
        ("classify", {"separator": "tab"}),
        ("classify", {"header": "1"}),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(task, key, save):
    with pytest.raises(UserError, match=f"^{next(iter(key))}=.* has no effect"):
        read(task, save('{"text": "a b", "label": 1}'), **key)


@pytest.mark.parametrize(
    ("head", "key"),
    [(Head("sequence"), {"stride": 8}), (Head("choice"), {"windows": True}), (Head("tokens"), {"windows": False})],
)
def test_window_keys_are_refused_where_they_do_not_apply(head, key):
    with pytest.raises(UserError, match=f"^{next(iter(key))}=.* has no effect"):
        catalogue.check_windows(TaskSettings(**key), head)
