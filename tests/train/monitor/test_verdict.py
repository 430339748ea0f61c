import dataclasses
import random

import pytest

from bertforge.train.monitor.history import History
from bertforge.train.monitor.verdict.judge import judge

TINY, TASK = (
    {"model.hidden": 128, "steps": 6, "phase2.steps": 6, "warmup": 0.1},
    {"task": "rte", "steps": 9, "warmup": 0.1},
)
PLATEAU, BLOWN_UP = [9, 7, 6.3, 6.3, 6.3], [9, 3, 3, 3, 7, 7, 7]


def run_of(losses, settings=TINY, validation=(), steady=None, **state):
    steady = {"unigram_loss": 7.0, **(steady or {})}
    rows = [{"step": n, "loss": x, **({} if "task" in settings else {"mlm_loss": x})} for n, x in enumerate(losses, 1)]
    rows = [row | steady for row in rows] + [{"step": n, "val_mlm_loss": x} for n, x in validation]
    return History("run", sorted(rows, key=lambda row: row["step"]), settings=settings, **state)


def scored(name, score, baseline, examples=400, constant=False):
    scores = {name: score, "baseline": {name: baseline}, "examples": examples, "constant_prediction": constant}
    return run_of([0.7], TASK, scores=scores, is_finished=True)


@pytest.mark.parametrize(
    ("run", "level", "text"),
    [
        (run_of([9, 7, 5, 4, 4, 4]), "good", "Learning from context"),
        (run_of([9], validation=[(1, 4)], is_finished=True), "good", "validation masked-LM loss is 4.00"),
        (run_of([9, 7, 7, 7, 7]), "bad", "Not using context yet"),
        (run_of([9, 7, 7], TINY | {"steps": 1000}), "warning", "warm-up, which ends at step 100."),
        (run_of([9, 7, 7], TINY | {"warmup_steps": 5}), "warning", "warm-up, which ends at step 5."),
        (run_of(PLATEAU), "warning", "Train on, or start afresh with recipe=fast"),
        (run_of(BLOWN_UP, checkpoints=(2, 4, 6)), "bad", "Branch from the checkpoint of step 4,"),
        (run_of(BLOWN_UP, checkpoints=(6,)), "bad", "3.00 to 7.00. Start again"),
        (run_of([9, 3, None]), "bad", "not finite"),
        (run_of([9]), "warning", "Too early"),
        (run_of([9, 4, 4, 4], steady={"data_wait": 0.4}), "warning", "40% of the time"),
        (run_of([9, 4, 4, 4], steady={"skipped_steps": 2}), "warning", "2 steps were skipped"),
        (run_of([9, 4, 4], validation=[(1, 4), (2, 5)]), "warning", "lower at step 1"),
        (run_of([4, 4, 4], validation=[(0, 2), (3, 4)]), "warning", "Worse than init"),
        (run_of([0.7] * 9, TASK), "bad", "Not learning"),
        (run_of([0.7, 0.7, 0.7, 0.3], TASK), "good", "Learning"),
        (run_of([0.7], TASK, is_finished=True), "warning", "not scored"),
        (scored("accuracy", 80.0, 68.0), "good", "accuracy is 80.00 on 400 examples, and the baseline's is 68.00"),
        (scored("accuracy", 70.0, 68.0), "warning", "chance"),
        (scored("accuracy", 70.0, 68.0, examples=40_000), "good", "Better"),
        (scored("matthews", 8.0, 0.0), "warning", "chance"),
        (scored("pearson", -3.0, 0.0), "bad", "No better"),
        (scored("f1", 81.0, 80.0, constant=True), "bad", "one answer"),
    ],
)
def test_the_verdict_names_what_is_wrong(run, level, text):
    assert judge(run)[-1].level == level and text in judge(run)[-1].text


def detecting(gains, generator=5.0, settings=(), **state):
    """With a row every 50 steps."""
    losses = generator if isinstance(generator, list) else [generator] * len(gains)
    rows = [
        {"step": 50 * n, "loss": 20, "mlm_loss": loss, "rtd_loss": 0.4 * (1 - gain)}
        | {"rtd_baseline": 0.4, "unigram_loss": 7.0}
        for n, (gain, loss) in enumerate(zip(gains, losses, strict=True), 1)
    ]
    return History("run", rows, settings=TINY | {"objective.name": "rtd", "steps": 999} | dict(settings), **state)


def distilling(losses, settings=(), more=(), **state):
    rows = [{"step": n, "loss": loss, "relation_loss": loss, **dict(more)} for n, loss in enumerate(losses, 1)]
    return History("run", rows, settings=TINY | {"objective.name": "distill"} | dict(settings), **state)


def with_rows(run, *rows):
    return dataclasses.replace(run, rows=sorted([*run.rows, *rows], key=lambda row: row["step"]))


def probed(*scores):
    rows = ({"step": n, "probe_score": score, "probe_baseline": 50.0} for n, score in enumerate(scores, 1))
    return with_rows(run_of([9, 4, 4, 4], checkpoints=(2,)), *rows)


@pytest.mark.parametrize(
    ("run", "level", "text"),
    [
        (detecting([-0.7, 0.2, 0.2, 0.2]), "good", "detection loss is 20.0% below"),
        (detecting([0.5] * 5 + [0.1] * 5), "good", "generator's training masked-LM loss is 5.00"),
        (detecting([0.015] * 4), "warning", "Barely detecting"),
        (detecting([-0.02] * 4), "bad", "Not detecting replaced tokens yet. The training detection loss is 2.0% above"),
        (detecting([0] * 4, settings={"warmup": 0.5}), "warning", "Wait for the warm-up"),
        (detecting([0.5] * 4, generator=8.0), "bad", "The generator is not using context"),
        (detecting([0.5] * 5 + [0] * 3, [8] * 5 + [6.5] * 3), "bad", "Not detecting"),
        (
            detecting([0.2] * 99 + [0] * 3, checkpoints=(4900, 5000)),
            "bad",
            "it. Branch from the checkpoint of step 4,900",
        ),
        (detecting([0.2] * 7, BLOWN_UP), "bad", "Diverged: the generator's masked-LM loss rose from 3.00 to 7.00"),
        (
            with_rows(detecting([0.2] * 3), {"step": 150, "val_rtd_loss": 0.21, "val_rtd_baseline": 0.3}),
            "good",
            "validation detection loss is 30.0% below",
        ),
        (distilling([3, 1, 1, 1]), "good", "Learning from the teacher. The relation loss went from 3 to 1."),
        (distilling([3, 1, 1, 1, 3, 3, 3], steps_before_phase_2=4), "good", "and in phase 2 from 3 to 3."),
        (distilling([0.001] * 3 + [0.05] * 3, {"init": "a"}), "good", "Close to the teacher"),
        (distilling([0.05] * 3), "bad", "no closer"),
        (distilling([3, 3, 3], {"resume_from": "a"}), "warning", "no closer"),
        (distilling([3] + [0.5] * 999 + [1.2] * 50), "bad", "Diverged: the relation loss rose from 0.50 to 1.20"),
        (distilling([3, 1, None]), "bad", "not finite"),
        (distilling([3, 1, 1, 1], more={"mlm_loss": 7, "unigram_loss": 7}), "bad", "Not using context"),
        (
            distilling([1.3] + [0.6] * 3 + [1.5] * 3, {"short_rows.first": 8}),
            "good",
            "0.6 and, as the rows grew, to 1.5",
        ),
        (run_of([3] * 3 + [4.5] * 3, TINY | {"mask_rate": 0.15, "mask_rate_end": 0.5}), "good", "Learning"),
        (run_of([3] * 3 + [4.5] * 3, TINY | {"mask_rate": 0.5, "mask_rate_end": 0.15}), "bad", "Diverged"),
        (probed(55, 70, 69), "good", "It scored 69.00 at step 3, and the baseline is 50.00"),
        (probed(55, 70, 60), "warning", "At step 2 it scored 70.00. That step's checkpoint"),
        (probed(49, None), "warning", "no better than its baseline"),
        (probed(52), "warning", "hardly better"),
    ],
)
def test_each_objective_and_the_probes_are_judged_by_their_own_figures(run, level, text):
    assert judge(run)[-1].level == level and text in judge(run)[-1].text


def test_losses_are_compared_within_a_phase():
    def text(losses, validation=(), **phases):
        return " ".join(finding.text for finding in judge(run_of(losses, validation=validation, **phases)))

    validation = [(2, 3.0), (3, 4.0), (4, 3.9)]
    assert "lower at step 2" in text([9, 4, 4, 4], validation)
    assert "lower" not in text([9, 4, 4, 4], validation, steps_before_phase_2=2)
    longer_rows = [3, 3, 3, 4.5, 4.5, 4.5]
    assert "Diverged" in text(longer_rows) and "Learning" in text(longer_rows, steps_before_phase_2=3)
    assert "lower phase2.lr" in text([3, 3, 3, *BLOWN_UP], steps_before_phase_2=3)
    assert "lower optimizer.lr" in text([*BLOWN_UP, 7, 7, 7], steps_before_phase_2=7)
    assert "Learning" in text([*BLOWN_UP, 3, 3, 3], steps_before_phase_2=7)
    assert "Not using context" in text([3, 3, 3, 7, 7, 7], [(3, 3.0)], steps_before_phase_2=3), "phase 1's is stale"


def test_no_run_gets_advice_that_it_cannot_use():
    rng, given = random.Random(0), set()
    for _ in range(2000):
        fact = {name: rng.random() < 0.3 for name in ("task", "fast", "init", "large", "finished", "saved", "warming")}
        settings = {"model.hidden": 1024 if fact["large"] else 128, "model.neighbour_start": fact["fast"], "steps": 9}
        settings |= {"init": "bert" if fact["init"] else None, "warmup": 0.9 * fact["warming"], "phase2.steps": 9}
        losses = rng.choice([PLATEAU, BLOWN_UP, [9], [], [9, 7, 7], [9, 3, None], [None], [4, 4, 4]])
        state = {"is_finished": fact["finished"], "checkpoints": (1,) * fact["saved"]}
        state["steps_before_phase_2"] = None if fact["task"] else rng.choice([None, 2])
        run = run_of(losses, settings | ({"task": "rte"} if fact["task"] else {}), steady={"data_wait": 0.5}, **state)
        text = " ".join(finding.text for finding in judge(run)).lower()
        useless = {
            "recipe=fast": fact["fast"] or fact["init"] or fact["task"] or fact["large"],
            "branch": fact["task"] or not fact["saved"],
            "shards": fact["task"],
            "warm-up": fact["finished"] or not fact["warming"],
            **dict.fromkeys(("train on", "too early", "wait ", "wait,", " yet"), fact["finished"]),
        }
        assert not [advice for advice, is_useless in useless.items() if is_useless and advice in text], (text, fact)
        given |= {advice for advice in useless if advice in text}
    assert given == set(useless)
