"""When checkpoints are written, and that kills and full disks never cost a good one."""

import random
import subprocess
import sys
import time

import pytest

from support import ranks
from support.commands import REPOSITORY, bertforge, contents, error_of, execute, model_of, read_metrics
from support.forking import Forked
from support.running import running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(small_job):
    return [*small_job, "nproc=2", "wandb.mode=disabled"]


@pytest.mark.parametrize("kills", [6, pytest.param(20, marks=pytest.mark.large)])
def test_kills_end_in_the_bits_of_an_unbroken_run(kills, job, two_lengths, tmp_path):
    job = [
        *job,
        f"data={two_lengths}",
        f"steps={2 * kills}",
        f"phase2.steps={20 + 3 * kills}",
        "phase2.batch_size=4",
        "optimizer=lamb",
        "zero=2",
    ]
    bertforge("pretrain", *job, f"out={tmp_path}/unbroken", "validation.every=25")
    rng, out, cut_saves = random.Random(0), tmp_path / "killed", 0

    def half_written():
        return list(out.glob("checkpoints/.step-0*.partial"))

    for attempt in range(kills):
        with running(out, *job, "checkpoint.every=2", "validation.every=25") as run:
            if attempt % 4 == 3:
                run.wait_until(run.children)
                time.sleep(rng.uniform(0, 0.3))  # somewhere in start-up
            else:
                target = run.steps_logged() + rng.randint(1, 4)
                run.wait_until(lambda run=run, target=target: run.steps_logged() >= target)
                run.wait_until(half_written) if attempt % 2 else time.sleep(rng.uniform(0, 0.05))
            (run.rank(0) if attempt % 4 == 1 else run.rank(1) if attempt % 4 == 2 else run.process).kill()
            assert run.ending()[0] != 0
            cut_saves += attempt % 4 == 1 and bool(half_written())
    bertforge("pretrain", *job, f"out={out}", "validation.every=25")

    assert cut_saves > 0 and model_of(out) == model_of(tmp_path / "unbroken")
    killed, unbroken = (
        [(row["step"], row["loss"]) for row in read_metrics(run)] for run in (out, tmp_path / "unbroken")
    )
    assert killed == unbroken and not half_written()


def test_checkpoints_come_by_minutes_and_the_best_is_kept(job, tmp_path):
    rules = ["checkpoint.every=0", "checkpoint.minutes=1e-9", "checkpoint.keep=2", "validation.every=1"]
    worsening = ["steps=12", "optimizer.lr=1", "health.loss_margin=1000", "warmup=1", "nproc=1"]
    bertforge("pretrain", *job, *rules, *worsening, f"out={tmp_path}")
    best = min(read_metrics(tmp_path, "val_mlm_loss"), key=lambda row: row["val_mlm_loss"])["step"]
    assert best < 11 and (tmp_path / "checkpoints/best").resolve().name == f"step-{best:08}"
    assert sorted(path.name for path in tmp_path.glob("checkpoints/step-*")) == [f"step-{n:08}" for n in (best, 11, 12)]


def test_training_goes_on_during_a_save_whose_files_are_those_of_one_that_it_waits_for(job, tmp_path):
    common = [*job, "checkpoint.every=2", "optimizer=lamb"]
    ranks.on_ranks(2, ranks.slow_disk, [*common, f"out={tmp_path}/slow"], [*common, f"out={tmp_path}/waited"])
    slow, waited = (contents(tmp_path / name / "checkpoints") for name in ("slow", "waited"))
    assert "step-00000002/exp_avg.safetensors" in slow and slow == waited


def test_a_full_disk_stops_the_run_and_keeps_the_last_good_checkpoint(job, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small file system")

    def on_disk(kilobytes):
        (tmp_path / "disk").mkdir(exist_ok=True)
        command = [sys.executable, REPOSITORY / "tests/support/small_disk.py", kilobytes, "pretrain", *job]
        command += ["checkpoint.every=2", "checkpoint.keep=1", "out=disk/run"]
        return execute(command, expect=1, cwd=tmp_path, start=Forked).stderr

    assert "error: cannot save step 0 in disk/run/checkpoints" in on_disk(200)
    stderr = on_disk(900)  # room for one checkpoint and a half
    assert "GB free" in stderr and "error: cannot save step 4" in stderr and "No space left" in stderr
    assert [path.name for path in tmp_path.glob("900/checkpoints/*")] == ["step-00000002"]
    assert "resuming from" in bertforge("pretrain", *job, f"out={tmp_path}/900").stderr


def test_a_checkpoint_with_a_changed_digit_is_not_trusted(job, tmp_path):
    bertforge("pretrain", *job, "nproc=1", f"out={tmp_path}/run")
    state = tmp_path / "run/checkpoints/step-00000006/state.json"
    state.write_text(state.read_text().replace('"updates": 6', '"updates": 7'))
    assert f"{state} is missing or damaged" in error_of("export", f"checkpoint={tmp_path}/run", f"out={tmp_path}/x")
