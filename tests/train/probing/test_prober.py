"""Whole runs with probes, on real ranks."""

import json
import random
import re
import shutil
from functools import cache

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import ranks, wandb_files
from support.commands import REPOSITORY, bertforge, read_metrics
from support.pretend_clock import VALIDATION
from support.probe_jobs import PROBE_STEP, SCORING, run_jobs
from support.task_files import sentence, write_task_files

pytestmark = pytest.mark.slow

LARGE = pytest.mark.large
# By (ranks, ZeRO stage), the objective.
LAYOUTS = {(1, 1): "mlm", (1, 2): "rtd", (1, 3): "distill", (2, 1): "mlm", (2, 2): "distill", (2, 3): "detached"}
TASKS = {
    "classify": ("reviews.csv", "mlm"),
    "multilabel": ("topics.json", "mlm"),
    "squad": ("squad", "rtd"),
    "stsb": ("pairs", "detached"),
    "ner": ("conll", "distill"),
}


@pytest.fixture(scope="module")
def objectives(small_model):
    return {
        "mlm": [],
        "rtd": ["objective=rtd"],
        "detached": ["objective=rtd", "objective.sharing=detached", "optimizer=adamw"],
        "distill": ["objective=distill", f"teacher={small_model}"],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = write_task_files(tmp_path_factory.mktemp("probes"), count=24), random.Random(0)
    pairs = [{"sentence1": sentence(rng), "sentence2": sentence(rng), "label": n % 2} for n in range(24)]
    (folder / "pairs").mkdir()
    for split in ("train", "dev"):
        (folder / f"pairs/{split}.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return folder


@pytest.fixture(scope="module")
def job(small_job, small_model):
    return [*small_job, f"init={small_model}", "steps=4", "model.dropout=0.1", "checkpoint.every=3"]


@pytest.fixture(scope="module")
def probe():
    return ["probe.task=stsb", "probe.data=pairs", "probe.steps=3", "probe.batch_size=4", "probe.every=2"]


@pytest.fixture(scope="module")
def runs(folder, job, objectives, probe):
    """On so many ranks and at that ZeRO stage, (a run without probes, one with)."""

    @cache
    def pair(count, zero):
        line = [*job, *objectives[LAYOUTS[count, zero]], f"zero={zero}"]
        plain, probed = (folder / f"{name}-{count}-{zero}" for name in ("plain", "probed"))
        jobs = [({}, [*line, f"out={plain}"]), ({}, [*line, *probe, f"out={probed}"])]
        assert run_jobs(count, jobs, cwd=folder).stdout.split() == ["finished"] * 2
        return plain, probed

    return pair


def tensors(run):
    return [path.read_bytes() for path in sorted(run.glob("checkpoints/step-00000004/**/*.safetensors"))]


def probe_rows(run):
    return read_metrics(run, "probe_score")


def probe_events(run):
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    return [event["step"] for event in events if event["event"] == "probe"]


@pytest.mark.parametrize(
    ("count", "zero"), [(1, 1), (2, 1), (2, 2), (2, 3), *(pytest.param(1, zero, marks=LARGE) for zero in (2, 3))]
)
def test_probes_change_no_bit_of_the_run(count, zero, runs):
    plain, probed = runs(count, zero)
    assert len(tensors(plain)) >= 3 and tensors(plain) == tensors(probed)
    assert [row["step"] for row in probe_rows(probed)] == probe_events(probed) == [0, 2, 4] and not probe_rows(plain)
    assert len({row["probe_score"] for row in probe_rows(probed)}) == 3


def test_one_model_gets_one_score_whatever_the_ranks_stage_and_objective(runs):
    """At step 0 all have init's encoder, but only masked LM keeps its pooler."""
    rows = {layout: probe_rows(runs(*layout)[1])[0] for layout in ((1, 1), (2, 1), (2, 2), (2, 3))}
    assert rows[1, 1] == rows[2, 1] != rows[2, 2] == rows[2, 3]
    assert list(rows[1, 1]) == ["step", "probe_pearson", "probe_spearman", "probe_score", "probe_baseline"]


@pytest.mark.parametrize("tasks", [("classify", "stsb", "ner"), pytest.param(("multilabel", "squad"), marks=LARGE)])
def test_a_probe_scores_as_finetune_does_on_that_steps_model(tasks, small_job, small_model, objectives, folder):
    """`finetune` goes through DeepSpeed and the exported files, and is itself tested against `transformers`."""
    pretrainings, finetunings = [], []
    for task in tasks:
        data, objective = TASKS[task]
        keys = [f"task={task}", f"data={data}", "max_len=24", "seed=3"]
        keys += ["steps=80", f"dev={data}"] if task == "classify" else ["steps=4", "batch_size=4"]
        probe = [f"probe.{word}" for word in [*keys, "lr=5e-3"]]
        # A new model gives every text nearly the same number, whose correlation is then mostly rounding.
        start = [f"init={small_model}", "optimizer.lr=1e-3"] if task == "stsb" else []
        pretrainings.append(({}, [*small_job, *start, "steps=1", *objectives[objective], *probe, f"out=with-{task}"]))
        machine = ["device=cpu", "peak_tflops=1", "wandb.mode=disabled"]
        finetunings.append([*keys, "optimizer.lr=5e-3", *machine, f"init=with-{task}", f"out=tuned-{task}"])
    run_jobs(1, pretrainings, cwd=folder)
    ranks.on_ranks(1, ranks.finetunes, finetunings, cwd=folder)
    for task in tasks:
        scores = json.loads((folder / f"tuned-{task}/scores.json").read_text())
        main = next(iter(scores["baseline"]))
        wanted = {f"probe_{name}": value for name, value in scores.items() if isinstance(value, float)}
        wanted |= {"step": 1, "probe_score": scores[main], "probe_baseline": scores["baseline"][main]}
        assert probe_rows(folder / f"with-{task}")[-1] == pytest.approx(wanted, abs=1e-3), task
        if task == "classify":  # which is trained for long enough to learn
            assert wanted["probe_score"] == 100 and wanted["probe_baseline"] == pytest.approx(100 / 3)


def test_a_run_that_is_stopped_in_each_probe_ends_like_an_unbroken_one(job, probe, runs, folder):
    line = [*job, *probe, "out=stopped"]
    # Each start has a trial, and each but the first begins with the probe that the one before did not finish.
    faults = [{1: "SIGTERM"}, {2: "SIGUSR1"}, {2: "SIGINT"}, {}]
    printed = run_jobs(2, [(own, line) for own in faults], cwd=folder)
    assert printed.stdout.splitlines() == ["exit 75", "exit 75", "exit 130", "finished"]
    assert "saved step 2 and stopped" in printed.stderr and "saved step 4 and stopped" in printed.stderr
    run, unbroken = folder / "stopped", runs(2, 1)[1]
    assert probe_rows(run) == probe_rows(unbroken) and tensors(run) == tensors(unbroken)
    assert [row["step"] for row in read_metrics(run)] == [1, 2, 3, 4]


def test_probe_keys_may_change_on_a_resume_and_a_step_is_probed_once(job, probe, runs, folder):
    run, (plain, probed) = folder / "changed", runs(1, 1)
    line = [*job, *probe, "out=changed"]
    run_jobs(1, [({2: "SIGUSR1"}, [*line, "probe.every=1", "probe.task=mrpc"]), ({}, line)], cwd=folder)
    shutil.rmtree(run / "model")  # as after a crash in the export
    run_jobs(1, [({}, line)], cwd=folder)
    first, *others = probe_rows(run)
    assert "probe_f1" in first and others == probe_rows(probed)[1:]
    assert tensors(run) == tensors(plain)


def test_a_failed_probe_costs_only_its_row_unless_it_fails_before_step_1(job, probe, runs, folder):
    jobs = [
        ({2: "memory"}, [*job, *probe, "out=starved"]),
        ({}, [*job, *probe, "probe.lr=1e30", "out=diverged"]),
        ({0: "memory"}, [*job, *probe, "out=too-large"]),
    ]
    printed = run_jobs(2, jobs, cwd=folder)
    *endings, error = printed.stdout.splitlines()
    assert endings == ["finished"] * 2 and "probe.task=stsb cannot run: its copy of the model does not fit" in error
    assert "warning: the probe at step 2 failed, and the run goes on: its copy" in printed.stderr
    assert printed.stderr.count("lower probe.lr") == 3 and not read_metrics(folder / "too-large")
    assert probe_rows(folder / "starved") == probe_rows(runs(2, 1)[1])[::2]
    assert not probe_rows(folder / "diverged") and probe_events(folder / "diverged") == [0, 2, 4]
    assert tensors(folder / "starved") == tensors(folder / "diverged") == tensors(runs(2, 1)[0])


def test_the_watchdog_lets_a_long_probe_finish_and_names_the_rank_of_one_that_hangs(job, probe, folder):
    line = [*job, *probe, "hang_seconds=3", "out=hung"]
    stderr = run_jobs(2, [({2: "slow", 3: "hang"}, line)], cwd=folder, expect=76).stderr
    assert "no progress for 3 s: rank 0 on" in stderr and "hangs, and the others wait for it" in stderr
    assert [row["step"] for row in probe_rows(folder / "hung")] == [0, 2] and len(tensors(folder / "hung")) == 3


def test_a_run_with_probes_ends_within_gpu_hours(job, probe, folder):
    line = [word for word in job if not word.startswith("steps=")]
    run_jobs(1, [({}, [*line, *probe, "probe.steps=12", "probe.every=4", "gpu_hours=0.4", "out=budget"])], cwd=folder)
    spent = json.loads((folder / "budget/usage.jsonl").read_text().splitlines()[-1])["gpu_hours"]
    unspent, a_probe = 3600 * (0.4 - spent), 12 * PROBE_STEP + SCORING
    assert 0 <= unspent < 32 + VALIDATION + a_probe < a_probe * len(probe_rows(folder / "budget")) / 2


def test_every_row_reaches_wandb_tensorboard_and_sync(job, probe, folder):
    run, more = folder / "tracked", ["probe.every=1", "validation.every=1", "tensorboard=true", "out=tracked"]
    run_jobs(1, [({}, [*job, *probe, *more])], cwd=folder, WANDB_MODE="offline")
    bertforge("sync", run, "wandb.mode=offline", WANDB_DIR=folder / "synced")
    for place in (run, folder / "synced"):
        sent = wandb_files.history(wandb_files.only_run_in(place))
        assert [{name: row[name] for name in row if name[0] != "_"} for row in sent] == read_metrics(run, "step")
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("probe/score")
    scores = [(row["step"], np.float32(row["probe_score"])) for row in probe_rows(run)]
    assert [(point.step, point.value) for point in curve] == scores and len(scores) == 5


def test_the_guides_examples_run(small_job, folder):
    toy = [word for word in small_job if word != "steps=6"] + ["steps=1", "probe.steps=1"]
    text = (REPOSITORY / "docs/guides/probes.md").read_text().replace("\\\n", "").replace("sst2", "mrpc")
    run, report, dry_run = (line.split() for line in re.findall(r"(?m)^bertforge (.*)", text))
    for words in ([*run, *toy], report):
        bertforge(*words, cwd=folder, WANDB_MODE="disabled")
    assert "probe_f1" in probe_rows(folder / "runs/probed")[0] and (folder / "runs/probed/report.html").exists()
    assert "probes of mrpc, every 5,000 steps" in bertforge(*dry_run, *toy, cwd=folder).stdout
