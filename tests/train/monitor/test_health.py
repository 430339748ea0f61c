import dataclasses
import json
import math
import random

import numpy as np
import pytest

from bertforge.files.errors import UserError
from bertforge.train.monitor.health import Health
from bertforge.train.settings import HealthSettings
from support.commands import bertforge, error_of, read_metrics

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


def entropy(share):
    return -sum(part * math.log(part) for part in (share, 1 - share) if part)


def detection_steps(course, tokens=2048, seed=0):
    """For each (generator's loss, skill), a batch of which the model knows `skill` of the tokens to be original."""
    rng = np.random.default_rng(seed)
    for generator_loss, skill in course:
        doubt = 0.12 / (1 - skill)  # the chance that any other token was replaced
        doubted = rng.binomial(tokens, 1 - skill)
        replaced = rng.binomial(doubted, doubt)
        loss = -(replaced * math.log(doubt) + (doubted - replaced) * math.log(1 - doubt)) / tokens
        yield {"mlm_loss": generator_loss, "rtd_loss": loss, "rtd_baseline": entropy(replaced / tokens)}


def follow_metrics(steps, resumes=False):
    health = Health()
    for step, metrics in enumerate(steps, 1):
        health.note_metrics(step, metrics, UNIGRAM if "mlm_loss" in metrics else None, SETTINGS)
        if resumes:
            health = Health(**json.loads(json.dumps(dataclasses.asdict(health))))
    return health


def relation_steps(losses):
    return [{"relation_loss": float(loss)} for loss in losses]


@pytest.mark.parametrize("tokens", [32, 256, 100_000])
def test_detection_may_return_to_the_baseline_while_the_generator_learns(tokens, caplog):
    untrained = [{"mlm_loss": 10.0, "rtd_loss": 0.69, "rtd_baseline": 0.42}] * 60
    easy = zip(np.linspace(10, 7, 400), [0.8] * 300 + list(np.linspace(0.8, 0, 100)), strict=True)
    course = [*easy, *[(6.5, 0)] * 200, *[(5.0, 0.6)] * 500, *[(3.0, 0.4)] * 2000]
    assert follow_metrics([*untrained, *detection_steps(course, tokens)]).best_gain > 0.1
    assert not caplog.records


@pytest.mark.parametrize("tokens", [256, 100_000])
def test_a_discriminator_that_had_learnt_and_then_ignores_the_text_is_suspect_and_then_fatal(tokens):
    steps = list(detection_steps([(5.0, 0.5)] * 200 + [(5.0, 0)] * 50, tokens))
    assert not follow_metrics(steps[:200]).is_suspect and follow_metrics(steps[:202]).is_suspect
    assert not follow_metrics(steps[:249] + steps[:1]).is_suspect
    with pytest.raises(UserError, match=r"step 250: the discriminator has collapsed.*lower optimizer.lr"):
        follow_metrics(steps, resumes=True)


def test_a_discriminator_that_never_learns_is_only_warned_of(caplog):
    assert not follow_metrics(detection_steps([(5.0, 0)] * 1000)).is_suspect
    assert [message.split(" the detection loss")[0] for message in caplog.messages] == [
        "step 500: for 500 steps",
        "step 1000: for 1000 steps",
    ]


def test_trouble_with_the_masked_tokens_is_put_down_to_the_generator(caplog):
    with pytest.raises(UserError, match=r"the generator's masked-LM loss is 7\.00"):
        follow_metrics(detection_steps([(3.0, 0.5)] * 100 + [(7.0, 0.5)] * 50))
    follow_metrics(detection_steps([(7.0, 0.5)] * 200))
    assert "so the generator is not yet using context" in caplog.text


@pytest.mark.parametrize(
    "course",
    [
        np.geomspace(5, 0.1, 2000),
        [1e-6] * 30 + [0.6] * 500,  # a copy of the teacher, until the learning rate moves it
        np.linspace(0.3, 1.5, 10_000),
        [0.01] + [2] * 200,
        [0.5] * 200 + [4] * 49 + [0.5] * 10 + [math.nan] * 3,
    ],
)
def test_a_noisy_relation_loss_is_healthy_unless_it_jumps_and_stays(course):
    noise = np.random.default_rng(0).lognormal(0, 0.15, len(course))
    assert not follow_metrics(relation_steps(course * noise)).is_suspect


def test_a_relation_loss_may_climb_only_while_short_rows_grow():
    steps = relation_steps([0.6] * 100 + list(np.linspace(0.6, 1.5, 100)) + [1.5] * 100)
    health = Health()
    for step, metrics in enumerate(steps, 1):
        health.note_metrics(step, metrics, None, SETTINGS, rows_are_short=step < 200)
    assert not health.is_suspect
    with pytest.raises(UserError, match="the relation loss"):
        follow_metrics(steps)


def test_a_relation_loss_that_stays_far_above_its_level_is_suspect_and_then_fatal():
    assert follow_metrics(relation_steps([0.6] * 100 + [1.5])).is_suspect
    with pytest.raises(UserError, match=r"step 150: the relation loss is 1\.50.* earlier 0\.60"):
        follow_metrics(relation_steps([0.6] * 100 + [1.5, 1.0, 1.0, 1.0, 1.5] * 10), resumes=True)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "cause"), [("rtd", "the generator's masked-LM loss is"), ("distill", "the relation loss is")]
)
def test_other_objectives_that_blow_up_stop_and_are_reported(objective, cause, small_job, small_model, tmp_path):
    job = [*small_job, f"objective={objective}", f"out={tmp_path}", "wandb.mode=disabled", "health.patience=9"]
    job += [f"teacher={small_model}"] * (objective == "distill")
    rising_rate = ["optimizer=adamw", "optimizer.lr=300", "steps=1000", "warmup=1"]
    assert cause in error_of("pretrain", *job, *rising_rate)
    assert "Diverged" in bertforge("report", tmp_path).stderr


@pytest.mark.slow
def test_the_relation_loss_is_watched_once_the_rows_are_whole(small_job, small_model, tmp_path):
    job = [*small_job, "objective=distill", f"teacher={small_model}", f"out={tmp_path}", "wandb.mode=disabled"]
    bertforge("pretrain", *job, "short_rows.first=4", "short_rows.until=0.6")
    state = json.loads((max(tmp_path.glob("checkpoints/step-*")) / "state.json").read_text())
    assert state["health"]["relation_losses_seen"] == 2, "steps 5 and 6"
