import csv
import json
import re
import shutil
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.config import compose_settings
from bertforge.files.errors import UserError
from bertforge.tasks.api import Bert
from bertforge.tasks.commands import evaluate, predict
from bertforge.tasks.data import examples
from bertforge.tasks.data.rows import logits_of
from bertforge.train.checkpoint.init import InitCheckpoint
from bertforge.train.commands import finetune
from bertforge.train.commands.finetune_plan import TaskJob
from support import ranks
from support.commands import contents, read_metrics
from support.numerics import relative_error
from support.task_files import WORDS, write_csv, write_task_files

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
STOCK = {
    "classify": ("reviews.csv", transformers.BertForSequenceClassification),
    "multilabel": ("topics.json", transformers.BertForSequenceClassification),
    "stsb": ("glue", transformers.BertForSequenceClassification),
    "ner": ("conll", transformers.BertForTokenClassification),
    "squad": ("squad", transformers.BertForQuestionAnswering),
    "choice": ("swag", transformers.BertForMultipleChoice),
}


def settings_of(command, *words):
    return compose_settings(command, parse_arguments(list(map(str, words))))


def scores_of(run):
    return json.loads((run / "scores.json").read_text())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_task_files(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def job(files, small_model):
    def arguments(task, *more):
        common = ["max_len=48", "batch_size=16", "optimizer.lr=5e-3", "dropout=0", "device=cpu", "wandb.mode=disabled"]
        return [f"task={task}", f"init={small_model}", f"data={files}/{STOCK.get(task, ['glue'])[0]}", *common, *more]

    return arguments


@pytest.fixture(scope="module")
def runs(job, files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    frozen = ["freeze=true", "zero=3"]
    lines = {task: job(task, f"epochs={40 if task == 'multilabel' else 15}") for task in STOCK} | {
        "glue": job("glue", "seeds=2", "epochs=2"),
        "cnn": job("classify", "head=cnn", "freeze=true", "epochs=30", f"dev={files}/reviews.csv"),
        "long": job("classify", "windows=true", "max_len=10", "epochs=15"),
        "linear": job("mrpc", *frozen, "epochs=1"),
        "best": job("classify", *frozen, "head=cnn", "select=best", "epochs=12", f"dev={files}/mislabelled.csv"),
        "still": job("mrpc", "optimizer.lr=0", "epochs=1"),
        "whole": job("ner", "dropout=0.1", "steps=6", "checkpoint.every=3", "checkpoint.keep=2"),
    }
    ranks.on_ranks(1, ranks.finetunes, [[*line, f"out={folder}/{name}"] for name, line in lines.items()])
    return folder


def stock_inputs(rows, chosen):
    batch = rows.batch(chosen, CPU)
    flat = {"input_ids": batch.ids, "attention_mask": torch.ones_like(batch.ids), "token_type_ids": batch.segments}
    padded = {name: pad_sequence(one.split(batch.sequences.lengths.tolist()), True) for name, one in flat.items()}
    return {name: one.unflatten(0, (-1, rows.width)).squeeze(1) for name, one in padded.items()}


def stock_logits(model, inputs):
    outputs, filled = model(**inputs), inputs["attention_mask"].bool()
    if "start_logits" in outputs:
        return torch.stack([outputs.start_logits, outputs.end_logits], -1)[filled]
    return outputs.logits[filled] if outputs.logits.ndim == 3 else outputs.logits


@pytest.mark.parametrize("task", STOCK)
def test_each_head_learns_and_loads_in_its_stock_class(task, runs, job):
    scores = scores_of(runs / task)
    name = next(iter(scores["baseline"]))
    assert (
        scores[name] >= 95
        and scores["baseline"][name] < (67 if task == "multilabel" else 50)
        and not scores["constant_prediction"]
    )

    peer, report = STOCK[task][1].from_pretrained(runs / task / "model", output_loading_info=True)
    assert not any(report.values()), report
    prepared = TaskJob.prepare(settings_of("finetune", *job(task)), tuned := InitCheckpoint.open(str(runs / task)))
    assert tuple(peer.config.id2label.values()) == prepared.head.labels or not prepared.head.labels
    rows = prepared.dev_rows
    assert (len(rows) > scores["examples"]) == (task in ("ner", "squad")), "long texts take several windows"
    ours = logits_of(tuned.load(prepared.head, settings_of("evaluate", "device=cpu")), rows)
    expected = stock_logits(peer, stock_inputs(rows, np.arange(len(rows)))).detach()
    np.testing.assert_allclose(ours.ravel(), expected.ravel(), atol=1e-4)


def test_training_on_two_ranks_matches_a_plain_transformers_loop(runs, job, tmp_path):
    """From models that have their heads, on targets that those have not seen."""
    more = ["steps=3", "log_every=1", "warmup=0", "optimizer.lr=1e-3", "optimizer.eps=1e-4", "micro_batch_tokens=150"]
    lines = {}
    for stage, task in enumerate(("classify", "stsb", "ner", "choice", "multilabel")):
        peer = STOCK[task][1].from_pretrained(runs / task / "model")
        torch.nn.init.normal_(peer.classifier.weight, std=0.1, generator=torch.Generator().manual_seed(0))
        peer.save_pretrained(shutil.copytree(runs / task / "model", tmp_path / task))
        lines[task] = job(task, *more, f"init={tmp_path}/{task}", f"zero={stage % 3 + 1}", f"out={tmp_path}/{task}-run")
    ranks.on_ranks(2, ranks.finetunes, list(lines.values()))
    for task, line in lines.items():
        prepared = TaskJob.prepare(settings_of("finetune", *line), InitCheckpoint.open(str(tmp_path / task)))
        objective, rows = prepared.plan(0, "unused").phases[0].objective, prepared.train
        peer, losses = STOCK[task][1].from_pretrained(tmp_path / task).double(), []
        groups = [
            {"params": [p for p in peer.parameters() if p.ndim == n], "weight_decay": 0.01 * (n - 1)} for n in (1, 2)
        ]
        optimizer = torch.optim.AdamW(groups, eps=1e-4)
        for step in range(3):
            chosen = objective.rows_from(16 * step, 16)
            labels = torch.from_numpy(rows.targets_of(chosen))
            if task == "ner":
                labels = pad_sequence(labels.where(labels >= 0, -100).split(rows.lengths[chosen].tolist()), True, -100)
            if task == "multilabel":
                labels = torch.tensor([[float(at in own) for at in range(3)] for own in labels.tolist()]).double()
            losses.append(peer(**stock_inputs(rows, chosen), labels=labels).loss)
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
            for group in optimizer.param_groups:
                group["lr"] = 1e-3 * (1 - step / 3)
            optimizer.step(), optimizer.zero_grad()
        assert [row["loss"] for row in read_metrics(tmp_path / f"{task}-run")] == pytest.approx(
            [x.item() for x in losses], abs=1e-5
        )
        before, after = (load_file(tmp_path / name / "model.safetensors") for name in (task, f"{task}-run/model"))
        name = "bert.encoder.layer.0.output.dense.weight"
        assert relative_error(after[name] - before[name], peer.state_dict()[name] - before[name]) < 1e-3
        score = next(iter(scores_of(tmp_path / f"{task}-run")["baseline"]))
        logged = read_metrics(tmp_path / f"{task}-run", f"val_{score}")[-1][f"val_{score}"]
        assert logged == pytest.approx(scores_of(tmp_path / f"{task}-run")[score], abs=1e-3)


def test_freezing_trains_the_head_alone(runs, small_model):
    before = load_file(small_model / "model.safetensors")
    for name, layer in (("cnn", "cnn."), ("linear", "classifier.")):
        after = load_file(runs / name / "model/model.safetensors")
        assert all(key.startswith(layer) or torch.equal(weight, before[key]) for key, weight in after.items())
    assert scores_of(runs / "cnn")["accuracy"] > 80


def test_select_keeps_the_best_epoch(runs):
    epochs = read_metrics(runs / "best", "val_accuracy")
    best = max(epochs, key=lambda row: row["val_accuracy"])
    assert scores_of(runs / "best")["accuracy"] == pytest.approx(best["val_accuracy"])
    assert best["val_accuracy"] > epochs[-1]["val_accuracy"]
    kept = (runs / "best" / name / "model.safetensors" for name in ("model", f"checkpoints/step-{best['step']:08}"))
    assert len({path.read_bytes() for path in kept}) == 1


@torch.no_grad()
def test_the_cnn_head_is_pytorchs_convolution_on_each_text_alone(runs):
    bert, weights, texts = Bert(runs / "cnn"), load_file(runs / "cnn/model/model.safetensors"), ["the list true", "is"]
    for text, found in zip(texts, bert.predict(texts), strict=True):
        states, pooled = bert.encode([text]).last_hidden_state.transpose(1, 2), []
        for width in (3, 4, 5):
            filters, bias = (weights[f"cnn.width_{width}.{name}"] for name in ("weight", "bias"))
            pooled.append(F.conv1d(F.pad(states, (width - 1, 0)), filters.view(100, width, -1).mT, bias).relu().amax(2))
        chances = F.linear(
            torch.cat(pooled, 1), weights["cnn.classifier.weight"], weights["cnn.classifier.bias"]
        ).softmax(1)
        assert [found[f"p_{label}"] for label in ("=mixed", "bad", "good")] == pytest.approx(
            chances[0].tolist(), abs=1e-5
        )


def test_windows_reach_the_end_of_a_long_text_and_truncation_is_counted(runs, tmp_path):
    ends = [("good", "true"), ("bad", "false"), ("=mixed", "none")] * 8
    rows = [(f"{' '.join(WORDS[n % 4 :][:8])} {word} {word}", label) for n, (label, word) in enumerate(ends)]
    write_csv(tmp_path / "new.csv", [("review", "sentiment"), *rows])
    for windows in ("true", "false"):
        job = [f"init={runs}/long", f"data={tmp_path}/new.csv", f"windows={windows}", f"out={tmp_path}/{windows}"]
        evaluate.run(settings_of("evaluate", *job))
    whole, cut = scores_of(tmp_path / "true"), scores_of(tmp_path / "false")
    assert whole["truncated"] == 0 and cut["truncated"] == 24 and whole["accuracy"] > cut["accuracy"] + 10


def test_seeds_give_a_mean_and_spread_and_one_class_is_flagged(runs):
    each = [scores_of(runs / f"glue/stsb/seed-{seed}")["pearson"] for seed in (0, 1)]
    scores = scores_of(runs / "glue")
    assert list(scores) == ["mrpc", "stsb"] and each[0] != each[1] and (runs / "glue/stsb/model/config.json").exists()
    assert [scores["stsb"]["pearson"], scores["stsb"]["spread"]["pearson"]] == [
        statistics.fmean(each),
        statistics.stdev(each),
    ]
    assert scores_of(runs / "still")["constant_prediction"] and scores_of(runs / "still")["baseline"]["accuracy"] == 50


def test_a_resumed_run_ends_in_the_same_bits(runs, job, tmp_path):
    copy = shutil.copytree(
        runs / "whole", tmp_path / "run", ignore=shutil.ignore_patterns("model", "*0006", "scores.json")
    )
    ranks.on_ranks(1, ranks.finetunes, [job("ner", "dropout=0.1", "steps=6", f"out={copy}")])
    assert contents(copy / "model") == contents(runs / "whole/model") and scores_of(copy) == scores_of(runs / "whole")


def test_a_finished_run_scores_the_test_file_that_it_is_given_now(runs, job, files, tmp_path):
    copy, lines = shutil.copytree(runs / "classify", tmp_path / "run"), (files / "reviews.csv").read_text().splitlines()
    for count in (30, 12):
        (tmp_path / "test.csv").write_text("\n".join(lines[: count + 1]))
        finetune.run(
            settings_of("finetune", *job("classify", "epochs=15", f"test={tmp_path}/test.csv", f"out={copy}")), []
        )
        assert scores_of(copy)["test"]["examples"] == count


def test_predict_writes_a_row_for_each_and_no_formula(runs, files, tmp_path):
    (tmp_path / "new.csv").write_text('text,review\nnot this,=the value none\n2,a,b\nnor this,"the, true"\n')
    job = [f"init={runs}/classify", f"data={tmp_path}/new.csv", f"out={tmp_path}/out"]
    with pytest.raises(UserError, match="line 3: the row has 3 cells"):
        predict.run(settings_of("predict", *job))
    predict.run(settings_of("predict", *job, "skip_bad=true"))
    rows = list(csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines()))
    assert [(row["text"], row["label"]) for row in rows] == [
        ("'=the value none", "'=mixed"),
        ("", ""),
        ("the, true", "good"),
    ]
    assert sum(float(value) for name, value in rows[0].items() if name.startswith("p_")) == pytest.approx(1, abs=1e-5)

    predict.run(settings_of("predict", f"init={runs}/squad", f"data={files}/squad", f"out={tmp_path}/answers.jsonl"))
    answers = [json.loads(line)["answer"] for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert len(answers) == 64 and {"", "True", "False None"} <= set(answers), "cut from the context, in its case"
    spans = Bert(runs / "ner").predict(["the Object of  class body"])[0]["spans"]
    assert [(one["text"], one["label"]) for one in spans] == [("Object", "THING"), ("class body", "KIND")]
    assert Bert(runs / "choice").predict(["the name"], [["is of", "the list true", "the type"]])[0]["label"] == 1


def test_several_labels_are_predicted_as_the_pipeline_of_transformers_does(runs, tmp_path):
    texts = ["the value of true none", "the value of"]
    ours = Bert(runs / "multilabel").predict(texts)
    assert [row["labels"] for row in ours] == [["NONE", "TRUE"], []]
    stock = transformers.pipeline("text-classification", str(runs / "multilabel/model"), top_k=None, device="cpu")
    for row, theirs in zip(ours, stock(texts), strict=True):
        assert [row[f"p_{one['label']}"] for one in theirs] == pytest.approx([one["score"] for one in theirs], abs=1e-5)


@pytest.mark.parametrize(("task", "run"), [("classify", "long"), ("multilabel", "multilabel"), ("ner", "ner")])
def test_scores_are_the_same_when_few_examples_are_held_at_a_time(task, run, runs, files, tmp_path, monkeypatch):
    job = [f"init={runs}/{run}", f"data={files}/{STOCK[task][0]}"]
    evaluate.run(settings_of("evaluate", *job, f"out={tmp_path}/whole"))
    monkeypatch.setattr(examples, "_LOGITS_AT_A_TIME", 40)
    evaluate.run(settings_of("evaluate", *job, f"out={tmp_path}/parts"))
    assert scores_of(tmp_path / "whole") == scores_of(tmp_path / "parts")


@pytest.mark.parametrize(
    ("task", "columns", "first"),
    [
        ("classify", 'text from "review"; label from "sentiment"; not read: "product"', r'true \[SEP\]\n  -> "good"'),
        ("stsb", 'text from "sentence1", "sentence2"; label from "score"', r"\[SEP\] .* \[SEP\]\n  -> 0"),
        ("multilabel", 'topics.json, list "valid"', r"\[SEP\]\n  -> none"),
        ("ner", 'words from "1"; tags from "3"; not read: "2"', r"\w+/O \w+/"),
        ("squad", 'question from "question"; context from "context"', r"-> no answer in this window"),
        ("choice", 'endings from "ending0", "ending1", "ending2"', r"true \[SEP\](\n.*){2}\n  -> number 1 of these 3"),
    ],
)
def test_every_task_shows_its_columns_and_its_first_example(task, columns, first, job, small_model, caplog):
    caplog.set_level("INFO")
    TaskJob.prepare(settings_of("finetune", *job(task)), InitCheckpoint.open(str(small_model)))
    assert columns in caplog.text and re.search(rf"first example:\n  \[CLS\] .*\n?.*{first}", caplog.text), caplog.text


def test_what_would_give_a_wrong_score_is_refused(runs, job, files, small_model):
    with pytest.raises(UserError, match="by the test labels"):
        TaskJob.prepare(
            settings_of("finetune", *job("ner", f"dev={files}/conll/eng.testb", "select=best")),
            InitCheckpoint.open(str(small_model)),
        )
    for init, task, message in (
        (small_model, "ner", "it has none"),
        (runs / "classify", "ner", "it has one for task=classify"),
        (runs / "classify", "mrpc", "trained on one text"),
    ):
        with pytest.raises(UserError, match=message):
            evaluate.run(
                settings_of(
                    "evaluate", f"init={init}", f"task={task}", f"data={files}/{'conll' if task == 'ner' else 'glue'}"
                )
            )
