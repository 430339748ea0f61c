"""What the objectives read and cost, which needs no ranks."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.checks.unused_keys import warnings_for
from bertforge.cli.config import compose_settings
from bertforge.kernels.sets import TORCH
from bertforge.model.config import ModelConfig
from bertforge.model.huggingface import build_model
from bertforge.preprocessing.ragged import from_arrow
from bertforge.train.commands.companions import generator_for
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.flops import training_flops
from bertforge.train.objectives.rtd import sample_seeds
from bertforge.train.settings import ObjectiveSettings
from support.ranks import plan_of

CPU = torch.device("cpu")


def micro_batches(objective, place, count=12, progress=0.0, ranks=1, max_tokens=10**6):
    own = (
        objective.read_batch(place, count, progress, Ranks(at, ranks, ranks, CPU), max_tokens) for at in range(ranks)
    )
    return [rows for batch in own for rows in batch.micro_batches]


def test_the_mask_rate_falls_over_phase_1_and_stays_down_in_phase_2(small_job, two_lengths):
    plan = plan_of([*small_job, f"data={two_lengths}", "mask_rate=0.5", "mask_rate_end=0.2", "out=unused"])
    assert plan.identity()["mask_rate_end"] == 0.2

    def rate(phase, progress):
        (rows,) = micro_batches(plan.phases[phase].objective, 0, 500, progress)
        return len(from_arrow(rows["masked_ids"])[0]) / (len(from_arrow(rows["input_ids"])[0]) - 3 * len(rows))

    rates = [rate(0, 0), rate(0, 0.5), rate(0, 1), rate(1, 0), rate(1, 1)]
    assert rates == pytest.approx([0.5, 0.35, 0.2, 0.2, 0.2], abs=0.01)


def test_the_samples_seeds_follow_the_seed_step_and_row_and_nothing_else(small_job):
    def seeds(*keys, place=0, **division):
        objective = plan_of([*small_job, "objective=rtd", *keys, "out=unused"]).phases[0].objective
        return np.concatenate([sample_seeds(rows) for rows in micro_batches(objective, place, **division)])

    usual = seeds()
    assert len(set(usual)) == len(usual)
    assert np.array_equal(seeds(ranks=3, max_tokens=40), usual)
    assert np.array_equal(seeds("short_rows.first=5"), usual)
    assert not set(usual) & {*seeds(place=12), *seeds("seed=1")}


@pytest.mark.parametrize(
    "keys",
    [
        "objective=rtd",
        "objective=rtd objective.sharing=detached objective.generator_hidden=64 objective.generator_layers=1",
        "objective=distill",
        "objective=distill objective.teacher_layer=1",
    ],
)
def test_counted_flops_include_the_second_model_and_are_those_that_pytorch_counts(keys, small_job, small_model):
    teacher = [f"teacher={small_model}"] * ("distill" in keys)
    sizes = ["model.hidden=64", "model.intermediate=256", "model.layers=3", "model.dropout=0.1"]
    plan = plan_of([*small_job, *sizes, *keys.split(), *teacher, "out=unused"])
    objective, model = plan.phases[0].objective, build_model(plan.config, TORCH, {}, plan.frozen)
    objective.prepare(TORCH, CPU, torch.float32)
    rows = objective.largest_micro_batch(4, 10**6)
    with FlopCounterMode(display=False) as counter:
        objective.loss_sums(model, TORCH, rows, CPU)[0].sum().backward()
    counted = training_flops(plan.config, np.full(4, 32), len(from_arrow(rows["masked_ids"])[0]))
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize(
    ("layers", "hidden", "heads", "expected"),
    [(12, 768, 12, (12, 256, 4, 1024)), (24, 1024, 16, (24, 256, 4, 1024)), (2, 128, 2, (2, 64, 2, 256))],
)
def test_the_generator_has_electras_published_sizes(layers, hidden, heads, expected):
    one = generator_for(ObjectiveSettings(), ModelConfig(100, layers, hidden, heads, 4 * hidden), None)
    assert (one.layers, one.hidden, one.heads, one.intermediate) == expected


@pytest.mark.parametrize(
    ("unused", "beside", "but_not_beside"),
    [
        ("objective.sharing=detached", "objective=distill", "objective=rtd"),
        ("objective.mlm_weight=1", "objective=mlm", "objective=distill"),
        ("pair_loss_weight=2", "objective=rtd", "objective=mlm"),
        ("mask_rate_end=0.1", "objective=distill", "objective=distill objective.mlm_weight=1"),
    ],
)
def test_a_key_of_another_objective_is_named(unused, beside, but_not_beside, shards):
    def warnings(words):
        arguments = parse_arguments([f"data={shards}", unused, *words.split()])
        return list(warnings_for(compose_settings("pretrain", arguments), arguments.overrides))

    (warning,) = warnings(beside)
    assert warning.startswith(f"{unused.partition('=')[0]} has no effect") and not warnings(but_not_beside)
