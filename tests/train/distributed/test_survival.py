"""Real processes that are killed, signalled, frozen and starved of memory."""

import os
import signal
import time

import pytest

from support import ranks
from support.commands import BERTFORGE, execute, launch, read_metrics
from support.running import running

pytestmark = pytest.mark.slow

ENDLESS = "steps=1000000"


@pytest.fixture(scope="module")
def job(small_job):
    return [*small_job, "nproc=2", "wandb.mode=disabled"]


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


def test_a_second_phase_that_does_not_fit_in_memory_stops_the_run_before_step_1(job, two_lengths, tmp_path):
    second = [f"data={two_lengths}", "phase2.batch_size=4000000", "micro_batch_tokens=3000000", "nproc=1"]
    command = ["prlimit", f"--data={2 << 30}", *BERTFORGE, "pretrain", *job, *second, f"out={tmp_path}"]
    stderr = execute(command, expect=1).stderr
    assert "does not fit in memory. Lower micro_batch_tokens" in stderr and not read_metrics(tmp_path)
