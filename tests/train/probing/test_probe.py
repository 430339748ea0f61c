"""What is settled before a run starts: the probe's keys and files, when it falls due, and what it will cost."""

import random
import re

import pytest

from bertforge.files.errors import UserError
from bertforge.train.commands.dry_run import describe_run
from bertforge.train.probing.probe import count_probes, is_probed, prepare_probe
from bertforge.train.run_folder import RunFolder
from support.commands import error_of
from support.ranks import plan_of
from support.task_files import write_csv, write_task_files


@pytest.fixture
def prepared(small_job, tmp_path, monkeypatch):
    monkeypatch.chdir(write_task_files(tmp_path))

    def prepare(words):
        plan = plan_of([*small_job, "out=run", *words.split()])
        return plan, prepare_probe(plan.settings.probe, plan)

    return prepare


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("probe.task=ner", "probe.data has no value. Set probe.data="),
        ("probe.data=conll", "probe.task has no value"),
        ("probe.task=ner probe.data=data=x", "probe.data=data=x: no such file"),
        ("probe.task=ner probe.data=conll probe.dev=nowhere", "probe.dev=nowhere: no such file"),
        ("probe.task=ner probe.data=conll probe.max_len=98", "probe.max_len=98, but the model has 97 positions"),
        ("probe.task=ner probe.data=conll probe.pair_column=2", "probe.pair_column=2 has no effect on probe.task=ner"),
        ("probe.task=classify probe.data=reviews.csv probe.label_column=x", "probe.data=reviews.csv: .* probe.label_c"),
        ("probe.task=regress probe.data=reviews.csv probe.label_column=2", "probe.data=reviews.csv: .*line 2"),
        ("probe.task=rte probe.data=glue/MRPC/test.tsv", "probe.data=glue/MRPC/test.tsv: "),
    ],
)
def test_an_error_names_the_probes_own_key(words, message, prepared):
    with pytest.raises(UserError, match=f"^{message}"):
        prepared(words)


@pytest.mark.slow
def test_bad_data_stops_a_dry_run_and_a_run_before_it_writes(small_job, tmp_path):
    job = [*small_job, "nproc=2", "probe.task=ner", "probe.data=nowhere", "out=run"]
    for dry_run in ("true", "false"):
        assert "error: probe.data=nowhere: " in error_of("pretrain", *job, f"dry_run={dry_run}", cwd=tmp_path)
    assert not (tmp_path / "run").exists()


def test_every_run_takes_the_same_examples_from_all_over_the_file(prepared, tmp_path):
    rows = [(f"the object {n}", "rare" if n < 2 else "early" if n < 500 else "late") for n in range(1000)]
    write_csv(tmp_path / "sorted.csv", [("text", "label"), *rows])
    words = "probe.task=classify probe.data=sorted.csv probe.examples=40 probe.dev_examples=30"
    (_, one), (_, other) = prepared(words), prepared(f"{words} seed=1 probe.seed=2 model.hidden=16")
    assert one.phase.objective.fingerprint == other.phase.objective.fingerprint
    assert (len(one.data.train), len(one.data.dev_rows)) == (40, 30)
    assert one.config.head.labels == ("early", "late", "rare") and 10 < sum(one.data.train.targets == 0) < 30
    labels = [example.target for example in one.data.scored["dev"].examples]
    assert one.baseline == pytest.approx(100 * max(map(labels.count, labels)) / 30)


def test_probes_fall_on_the_multiples_and_the_phases_ends_and_are_counted_right(prepared, two_lengths, small_model):
    rng, second = random.Random(0), f"data={two_lengths} phase2.steps=5"
    for plan, start in ((prepared(second)[0], set()), (prepared(f"{second} init={small_model}")[0], {0})):
        for _ in range(100):
            first, more, every = rng.randint(1, 20), rng.randint(1, 20), rng.randint(0, 12)
            plan.settings.probe.every, sized = every, plan.with_steps([first, more])
            wanted = start | {first, first + more} | set(range(every, first + more + 1, every) if every else ())
            assert {step for step in range(first + more + 1) if is_probed(sized, step)} == wanted
            assert count_probes(sized) == len(wanted)


def test_a_dry_run_counts_the_probes_hours(prepared):
    def hours_and_text(words):
        plan, _ = prepared(f"steps=100000 gpu=h100 {words}")
        text = describe_run(plan, RunFolder("run"))
        return float(re.search(r"in all +\S+ +(\S+)", text)[1]), text

    without, plain = hours_and_text("")
    hours, text = hours_and_text("probe.task=ner probe.data=conll probe.every=1000 probe.steps=2000")
    assert "probe" not in plain and "probes of ner, every 1,000 steps, at each phase's end: 2,000 steps" in text
    seconds, share = map(float, re.search(r"100 in all, at an estimated (\S+) s each, and (\S+)%", text).groups())
    assert hours - without == pytest.approx(100 * seconds / 3600, rel=0.02) == hours * share / 100
    assert "warning: probes take much of this run" in text
