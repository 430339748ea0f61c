"""Real processes that are killed, signalled, frozen and starved of disk or memory."""

import os
import random
import signal
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest

from support import ranks
from support.commands import BERTFORGE, bertforge, contents, environment, error_of, execute, launch, read_metrics
from support.forking import Forked

ENDLESS = "steps=1000000"


class Running:
    def __init__(self, process, out):
        self.process, self.out = process, out

    def wait_until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert self.process.poll() is None, self.process.communicate(timeout=10)[1]
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def steps_logged(self):
        path = self.out / "metrics.jsonl"
        return path.read_text().count('"loss"') if path.exists() else 0

    def children(self):
        return sorted(psutil.Process(self.process.pid).children(), key=lambda child: (child.create_time(), child.pid))

    def rank(self, number):
        return self.children()[number]

    def ending(self):
        """(exit code, standard error). Returns only once every process that holds the pipe is gone."""
        stderr = self.process.communicate(timeout=120)[1]
        assert "Traceback" not in stderr, stderr
        return self.process.returncode, stderr


@contextmanager
def running(out, *arguments, start=Forked):
    process = start([*BERTFORGE, "pretrain", *arguments, f"out={out}"], environment())
    try:
        yield Running(process, out)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def job(small_job):
    return [*small_job, "nproc=2", "wandb.mode=disabled"]


@pytest.mark.parametrize("kills", [6, pytest.param(20, marks=pytest.mark.large)])
def test_kills_end_in_the_bits_of_an_unbroken_run(kills, job, two_lengths, tmp_path):
    job = [
        *job,
        f"data={two_lengths}",
        "steps=40",
        "phase2.steps=80",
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

    assert cut_saves > 0 and contents(out / "model") == contents(tmp_path / "unbroken/model")
    killed, unbroken = (
        [(row["step"], row["loss"]) for row in read_metrics(run)] for run in (out, tmp_path / "unbroken")
    )
    assert killed == unbroken and not half_written()


@pytest.mark.parametrize(
    ("name", "target", "code"), [("USR1", "rank", 75), ("TERM", "command", 75), ("INT", "group", 130)]
)
def test_a_signal_makes_all_ranks_save_the_same_step(name, target, code, job, tmp_path):
    with running(tmp_path, *job, ENDLESS) as run:
        run.wait_until(run.steps_logged)
        pid = {"rank": run.rank(1).pid, "command": run.process.pid, "group": -run.process.pid}[target]
        os.kill(pid, signal.Signals[f"SIG{name}"])
        exit_code, stderr = run.ending()
    step = read_metrics(tmp_path)[-1]["step"]
    assert exit_code == code and f"saved step {step} and stopped" in stderr
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == [f"step-{step:08}"]


@pytest.mark.parametrize(("name", "steps"), [("TERM", 0), ("USR1", 1)])
def test_a_signal_during_start_up_is_not_lost_and_not_fatal(name, steps, job, tmp_path):
    with running(tmp_path, *job, ENDLESS, start=launch) as run:  # the signal must come during the imports
        run.wait_until(run.children)
        run.process.send_signal(signal.Signals[f"SIG{name}"])
        assert run.ending()[0] == 75 and run.steps_logged() == steps


def test_signals_during_the_last_save_and_the_export_lose_nothing(job, tmp_path):
    with running(tmp_path, *job, "nproc=1") as run:
        run.wait_until(lambda: run.steps_logged() == 6)
        while run.process.poll() is None:
            run.process.terminate()
            time.sleep(0.002)
        assert run.ending()[0] == 0 and (tmp_path / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("fate", "message"),
    [(signal.SIGKILL, "rank 1 was ended by SIGKILL"), (signal.SIGSTOP, "no progress for 4 s: rank 1 on")],
)
def test_a_rank_that_dies_or_freezes_ends_the_job_and_is_named(fate, message, job, tmp_path):
    with running(tmp_path, *job, ENDLESS, "hang_seconds=4") as run:
        run.wait_until(run.steps_logged)
        run.rank(1).send_signal(fate)
        code, stderr = run.ending()
    assert code == (1 if fate == signal.SIGKILL else 76) and stderr.count("error: ") == 1 and message in stderr


def test_a_rank_that_hangs_while_its_process_lives_is_named(job, tmp_path):
    stderr = ranks.on_ranks(
        2, ranks.late_third_batch, [*job, "hang_seconds=4", f"out={tmp_path}"], 600, expect=76
    ).stderr
    assert "rank 1 on" in stderr and "hangs, and the others wait for it" in stderr


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_training_outlives_wandb(fate, small_job, tmp_path):
    with running(tmp_path, *small_job, ENDLESS) as run:
        run.wait_until(lambda: run.steps_logged() and list(tmp_path.glob("wandb/*/*.wandb")))
        (service,) = run.children()
        service.send_signal(fate)
        target = run.steps_logged() + 50
        run.wait_until(lambda: run.steps_logged() > target)
        run.process.terminate()
        code, stderr = run.ending()
    assert code == 75 and "warning: W&B" in stderr and "bertforge sync" in stderr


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
        script = (
            f'mount -t tmpfs -o size={kilobytes}k none disk && "$@"; code=$?; cp -r disk/run {kilobytes}; exit $code'
        )
        command = [*BERTFORGE, "pretrain", *job, "checkpoint.every=2", "checkpoint.keep=1", "out=disk/run"]
        return execute(["unshare", "--mount", "sh", "-c", script, "-", *command], expect=1, cwd=tmp_path).stderr

    assert "error: cannot save step 0 in disk/run/checkpoints" in on_disk(200)
    stderr = on_disk(900)  # room for one checkpoint and a half
    assert "GB free" in stderr and "error: cannot save step 4" in stderr and "No space left" in stderr
    assert [path.name for path in tmp_path.glob("900/checkpoints/*")] == ["step-00000002"]
    assert "resuming from" in bertforge("pretrain", *job, f"out={tmp_path}/900").stderr


def test_a_second_phase_that_does_not_fit_in_memory_stops_the_run_before_step_1(job, two_lengths, tmp_path):
    second = [f"data={two_lengths}", "phase2.batch_size=4000000", "micro_batch_tokens=3000000", "nproc=1"]
    command = ["prlimit", f"--data={2 << 30}", *BERTFORGE, "pretrain", *job, *second, f"out={tmp_path}"]
    stderr = execute(command, expect=1).stderr
    assert "does not fit in memory. Lower micro_batch_tokens" in stderr and not read_metrics(tmp_path)


def test_a_checkpoint_with_a_changed_digit_is_not_trusted(job, tmp_path):
    bertforge("pretrain", *job, "nproc=1", f"out={tmp_path}/run")
    state = tmp_path / "run/checkpoints/step-00000006/state.json"
    state.write_text(state.read_text().replace('"updates": 6', '"updates": 7'))
    assert f"{state} is missing or damaged" in error_of("export", f"checkpoint={tmp_path}/run", f"out={tmp_path}/x")
