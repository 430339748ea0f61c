import json
import math
import random

import pytest

from bertforge.files.errors import UserError
from bertforge.train.monitor.health import Health
from bertforge.train.settings import HealthSettings
from support.commands import error_of, read_metrics

SETTINGS, UNIGRAM = HealthSettings(), 7.0


def follow(losses):
    health = Health()
    for step, loss in enumerate(losses, 1):
        health.note_loss(step, loss, UNIGRAM, SETTINGS)
    return health


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_falling_loss_with_a_short_spike_is_healthy(seed, caplog):
    rng = random.Random(seed)
    losses = [2 + 8 * math.exp(-step / 300) + rng.gauss(0, 0.5) + 5 * (1500 < step < 1540) for step in range(3000)]
    follow(losses)
    assert not caplog.records


def test_a_loss_that_stays_far_above_its_best_is_suspect_and_then_fatal():
    assert follow([3.0] * 100 + [7.0] * 49).is_suspect
    with pytest.raises(UserError, match=r"step 150: .* far above its best of 3\.00"):
        follow([3.0] * 100 + [7.0] * 50)


def test_one_easy_first_batch_does_not_set_the_best():
    assert not follow([0.1] + [3.0] * 100).is_suspect


def test_staying_at_the_unigram_loss_is_warned_of(caplog):
    follow([7.05] * 200)
    assert "stayed at the corpus's unigram loss (7.00)" in caplog.text


def test_only_skips_in_a_row_are_fatal_and_fp16_gets_time_to_settle():
    health = Health()
    for step in range(100):
        health.note_update(step, step % 5 > 0, False, SETTINGS)
    for step in range(16):
        health.note_update(step, True, True, SETTINGS)
    with pytest.raises(UserError, match="21 steps in a row"):
        health.note_update(0, True, True, SETTINGS)


@pytest.mark.parametrize(("lr", "cause"), [("1e30", "not finite for 5 steps in a row"), ("30", "far above its best")])
def test_a_run_that_blows_up_stops_and_keeps_its_checkpoint_from_before(lr, cause, small_job, tmp_path):
    job = [
        *small_job,
        "steps=1000",
        f"out={tmp_path}",
        "wandb.mode=disabled",
        "checkpoint.every=1",
        "health.patience=9",
    ]
    assert cause in error_of("pretrain", *job, f"optimizer.lr={lr}", "warmup=0")
    first = min(tmp_path.glob("checkpoints/step-*"))
    assert json.loads((first / "state.json").read_text())["step"] == 1 and not (tmp_path / "model").exists()
    assert read_metrics(tmp_path)[-1]["skipped_steps"] == (5 if lr == "1e30" else 0)
    assert 4 < read_metrics(tmp_path)[0]["unigram_loss"] < math.log(601)
