import html
import json
import re
from xml.etree import ElementTree

import pytest
import yaml

from bertforge.train.monitor.comparison import compare
from bertforge.train.monitor.history import History
from bertforge.train.monitor.page import COLOURS, status
from support.commands import bertforge, error_of, read_metrics
from support.task_files import write_csv


def rows_of(losses, **more):
    steady = {"unigram_loss": 7.0, "tokens_per_second": 100.0, "data_wait": 0.0, "lr": 1e-4, "grad_norm": 1.0} | more
    return [{"step": n, "tokens": 100 * n, "loss": x, "mlm_loss": x, **steady} for n, x in enumerate(losses, 1)]


def write_run(run, rows, config=(), job=(), events=()):
    run.mkdir(parents=True)
    for name, lines in (("metrics.jsonl", rows), ("events.jsonl", events), ("run.json", [{"id": 1, "job": dict(job)}])):
        (run / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    (run / "config.yaml").write_text(yaml.safe_dump({"out": str(run), **dict(config)}))


def page_of(*arguments, cwd):
    return (cwd / bertforge("report", *arguments, cwd=cwd).stdout.strip()).read_text()


def comparison(page):
    table = re.search('<table id="comparison">(.*?)</table>', page, re.DOTALL)[1]
    rows = [re.findall("<t[hd]>(.*?)</t[hd]>", row) for row in table.split("<tr>")[1:]]
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in rows]


def charts(page):
    return [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page, re.DOTALL)]


def curves(chart, colours="#0b6bcb|#d9480f"):
    """The words of each one's path: a letter, x and y for each point."""
    paths = chart.findall(".//{*}g/{*}path")
    return [path.get("d").split() for path in paths if re.search(colours, path.get("style", ""))]


def test_the_page_overlays_runs_stands_alone_and_keeps_names_as_text(tmp_path):
    events = [{"event": "start", "step": step, "seconds": 3, "lost_steps": step} for step in (0, 2)]
    for name, rows in (("<b>a&b", rows_of([9, 7, 5, 4], data_wait=0.25)), ("other", rows_of([9, 8])), ("empty", [])):
        write_run(tmp_path / name, rows, {"init": name}, events=events)
    for _ in range(2):
        page = page_of("<b>a&b", "other", "empty", cwd=tmp_path)
    assert "<b>" not in page and "&lt;b&gt;a&amp;b" in page
    assert not re.search(r'<script|src=|href="[^#]|url\([^#]', page)
    loss, *others = charts(page)
    falling, unigram, *_ = ([float(y) for y in curve[2::3]] for curve in curves(loss))
    assert "Masked-LM loss" in "".join(loss.itertext()) and len(others) == 4 and len(curves(loss)) == 4
    assert len(falling) == 4 and falling == sorted(falling) and falling[1] == unigram[0], "y grows downwards"
    assert "<td>3.0 s (26%)</td><td>1.0 s (9%)</td>" in page and "<td>1.5 s (13%)</td><td>1</td>" in page

    (tmp_path / "mine.html").write_text("mine")
    assert "no earlier report" in error_of("report", "other", "out=mine.html", cwd=tmp_path)
    assert "is not a run" in error_of("report", tmp_path / "absent")
    assert "none of these runs has recorded" in error_of("report", "other", "axis=gpu_hours", cwd=tmp_path)


def test_a_sweeps_folder_gives_a_table_of_what_differs_and_curves_against_gpu_hours(tmp_path):
    for number, lr, loss in ((10, 1e-3, 4.25), (9, 1e-4, 5.5)):
        rows = rows_of([9, 7, 6])
        if number == 9:  # the other is a released run: it has no GPU-hours, and lacks the keys that came later
            rows = [row | {"gpu_hours": hours} for row, hours in zip(rows, (1, 2, 10), strict=True)]
        noise = {"data": f"copy-{number}", "log_every": number, "wandb": {"name": str(number)}, "phase2": {"lr": lr}}
        config = {"optimizer": {"lr": lr}, **noise, **({"pair_loss_weight": 1.0, "zero": 2} if number == 9 else {})}
        write_run(tmp_path / f"sweep/{number}", [*rows, {"step": 3, "val_mlm_loss": loss}], config, {"data": "same"})
        (tmp_path / f"sweep/{number}/model").mkdir()
    write_run(tmp_path / "sweep/.submitit/copy", [])
    (tmp_path / "sweep/multirun.yaml").touch()
    page = page_of("sweep", "sweep/9", "axis=gpu_hours", cwd=tmp_path)
    assert comparison(page) == [
        ["Run", "optimizer.lr", "zero", "Validation loss", "Steps", "Tokens", "GPU-hours"],
        ["sweep/9", "0.0001", "2", "5.500", "3", "300", "10.0"],
        ["sweep/10", "0.001", "1", "4.250", "3", "300", "unknown"],
    ]
    assert "for want of recorded GPU-hours: sweep/10." in page and not curves(charts(page)[0], "#d9480f")
    first, second, third = map(float, curves(charts(page)[0])[0][1::3])
    assert (third - second) / (second - first) == pytest.approx(8)


def test_objectives_keep_their_own_curves_and_columns_and_share_the_probes(tmp_path):
    detection = {"rtd_loss": 0.3, "rtd_baseline": 0.4}
    relations = [{"step": n, "loss": 1 / n, "relation_loss": 1 / n} for n in (1, 2, 3)]
    runs = {
        "mlm": (rows_of([9, 7, 5]), {"mlm_loss": 5.0}, {"pair_loss_weight": 2.0}),
        "rtd": (rows_of([9, 7, 6], **detection), {"mlm_loss": 6.0, **detection}, {"by_size": ["steps"]}),
        "distill": (relations, {"relation_loss": 0.25}, {"teacher": "bert"}),
    }
    for number, (name, (rows, validation, config)) in enumerate(runs.items(), 1):
        rows += [{"step": 3} | {f"val_{key}": value for key, value in validation.items()}]
        rows.insert(0, {"step": 0, "probe_score": 15.0, "probe_baseline": 10.0})
        rows += [{"step": 3, "probe_f1": 20.0 * number, "probe_score": 20.0 * number, "probe_baseline": 10.0}]
        config |= {"objective": {"name": name, "temperature": number}, "probe": {"task": "ner", "every": number}}
        write_run(tmp_path / name, rows, config, {"objective": name}, [{"event": "probe", "step": 0, "seconds": 3}])
        (tmp_path / name / "model").mkdir()
    page = page_of(*runs, cwd=tmp_path)
    assert [list(column) for column in zip(*comparison(page), strict=True)][1:-3] == [
        ["objective.name", "mlm", "rtd", "distill"],
        ["Probe score", "20.00 (10.00)", "40.00 (10.00)", "60.00 (10.00)"],
        ["Validation loss", "5.000", "–", "–"],
        ["Detection loss", "–", "0.300 (0.400)", "–"],
        ["Generator's loss", "–", "6.000", "–"],
        ["Relation loss", "–", "–", "0.250"],
    ]
    assert "Losses of different objectives cannot be compared" in page and "These probes differ" not in page
    assert "<th>Probes</th>" in page and "<td>3.0 s (50%)</td>" in page

    def drawn(title):
        chart = next(one for one in charts(page) if title in one.itertext())
        return [bool(curves(chart, colour)) for colour in COLOURS[:3]]

    assert drawn("Masked-LM loss") == [True, False, False] and drawn("Relation loss") == [False, False, True]
    assert drawn("Detection loss") == drawn("Generator's masked-LM loss") == [False, True, False]
    assert drawn("Probe score") == [True, True, True]


def test_scores_that_were_earned_on_other_terms_are_said_not_to_compare():
    def notes(*settings):
        rows = [{"step": 1, "probe_score": 5.0, "probe_baseline": 1.0}]
        return " ".join(compare([History("a", rows, settings=own) for own in settings]).notes)

    assert "These probes differ" in notes({"probe.data": "a"}, {"probe.data": "b"})
    assert "another teacher" in notes(*({"objective.name": "distill", "teacher_checksum": one} for one in "ab"))
    moved = ({"objective.name": "distill", "teacher": path, "probe.seed": path} for path in "ab")
    assert "cannot be compared" not in notes(*moved)


def test_validation_rows_are_placed_between_the_training_rows_around_them():
    rows = [{"step": 10, "loss": 1, "tokens": 100}, {"step": 20, "loss": 1, "tokens": 500, "gpu_hours": 2.0}]
    points = [(0, 9.0), (5, 8.0), (15, 7.0), (20, 6.0), (25, 5.0)]
    assert History("a", rows).against("tokens", points) == [(0, 9), (50, 8), (300, 7), (500, 6)]
    assert History("a", rows).against("gpu_hours", points) == [(2, 6)], "it was begun by a release that had none"
    assert History("a", rows, settings={"resume_from": "b"}).against("tokens", points) == [(300, 7), (500, 6)]


@pytest.mark.parametrize(
    ("recorded", "before_phase_2", "shown"),
    [
        ({"gpu_hours": 12.0, "hours_left": 0.5}, 100, "of 150, 300 tokens, 12.0 GPU-hours, 30.0 min left"),
        ({}, None, "of 100, 300 tokens, 97.0 s left, GPU-hours unknown"),
        ({}, 100, "of 150, 300 tokens, GPU-hours unknown, time left unknown"),
    ],
)
def test_an_unfinished_run_shows_what_is_known_of_its_cost_and_time_left(recorded, before_phase_2, shown):
    settings = {"steps": 100, "phase2.steps": 50}
    run = History("a", rows_of([9, 8, 7], **recorded), settings=settings, steps_before_phase_2=before_phase_2)
    assert status(run) == f"not finished; step 3 {shown}"


@pytest.mark.slow
def test_a_finished_fine_tunes_seeds_are_judged_by_their_scores_and_it_still_resumes(small_model, tmp_path):
    write_csv(
        tmp_path / "t.csv", [("text", "label"), *((f"{('a class', 'the name')[n % 2]} {n}", n % 2) for n in range(60))]
    )
    job = ["finetune", "task=classify", f"init={small_model}", "data=t.csv", "out=run", "seeds=2", "steps=2"]
    bertforge(*job, "peak_tflops=1", "wandb.mode=disabled", cwd=tmp_path)
    page = page_of("run", "axis=tokens", cwd=tmp_path)
    table = comparison(page)
    by_run = [dict(zip(table[0], row, strict=True)) for row in table[1:]]
    assert table[0][:3] == ["Run", "seed", "Dev accuracy"] and len(by_run) == 2 and "Too early" not in page
    for cells in by_run:
        scores = json.loads((tmp_path / "run" / cells["Run"] / "scores.json").read_text())
        assert cells["Dev accuracy"] == f"{scores['accuracy']:.2f} ({scores['baseline']['accuracy']:.2f})"
        assert f"The dev accuracy is {scores['accuracy']:.2f}" in page
        assert cells["Tokens"] == f"{read_metrics(tmp_path / 'run' / cells['Run'])[-1]['tokens']:,}"
    bertforge(*job, cwd=tmp_path)
