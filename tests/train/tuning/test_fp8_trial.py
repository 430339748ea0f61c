"""The start-up check of FP8, with faults planted in what it checks."""

import dataclasses
import logging

import numpy as np
import pytest
import torch

from bertforge.files.errors import UserError
from bertforge.kernels.fp8 import product, torch_op
from bertforge.kernels.fp8.product import Casts
from bertforge.kernels.gelu import triton_op as gelu_triton
from bertforge.kernels.sets import TORCH
from bertforge.kernels.triton_set import TRITON
from bertforge.model.config import ModelConfig
from bertforge.model.families.modernbert import ModernBertConfig
from bertforge.train import hardware
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.objectives.masked_lm import MaskedLmLoss
from bertforge.train.tuning import fp8_trial
from bertforge.train.tuning.tuner import Job

BERT = ModelConfig(600, layers=2, hidden=32, heads=2, intermediate=48)
MODERNBERT = ModernBertConfig(600, layers=6, hidden=64, heads=2, intermediate=96, window=4, pad_id=590)


def prove(device, kernels=TORCH, config=BERT):
    ranks = Ranks(0, 1, 1, device)
    ranks.all_gather = lambda value: [value]
    compute = hardware.ComputeSetup(device.type, torch.bfloat16, kernels.name, recompute=False, fp8=True)
    fp8_trial.prove_fp8(Job(config, compute, MaskedLmLoss(24, 0.15), np.full(8, 24)), kernels, 48, ranks)


@pytest.mark.parametrize("config", [BERT, MODERNBERT], ids=["bert", "modernbert"])
@pytest.mark.parametrize(("seconds", "words"), [(0.8, "run at 1.25 times"), (1.25, "NOT FASTER HERE")])
def test_a_sound_card_passes_and_is_told_if_fp8_is_slower(config, seconds, words, device, monkeypatch, caplog):
    monkeypatch.setattr(fp8_trial, "seconds_of", lambda work, _: work() and (seconds if work.keywords["fp8"] else 1))
    state = torch.get_rng_state()
    with caplog.at_level(logging.INFO):
        prove(device, config=config)
    (record,) = caplog.records
    assert words in record.getMessage() and (record.levelname == "WARNING") == (seconds > 1)
    assert torch.equal(state, torch.get_rng_state())


def test_a_cast_that_rounds_towards_zero_is_caught(device):
    def truncating(x, operand):
        return torch_op.cast((x.view(torch.int16) & -16).view(x.dtype), operand)

    with pytest.raises(UserError, match=r"casts to FP8: differs .* Use precision=bf16"):
        prove(device, dataclasses.replace(TORCH, fp8=Casts(truncating, torch_op.transpose)))


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_wrong_scale_in_the_backward_products_is_caught(factor, device, monkeypatch):
    def wrong(*arguments, sums_fast=False, sound=product.multiply):
        return sound(*arguments) * (1 if sums_fast else factor)

    monkeypatch.setattr(product, "multiply", wrong)
    with pytest.raises(UserError, match="layers in FP8: differs"):
        prove(device)


def test_a_fault_that_shows_only_from_the_second_step_on_is_caught(device, monkeypatch):
    """GELU's own copy, with its transpose written somewhere else."""

    def misplaced(copy, sound=gelu_triton.target):
        elsewhere = sound(copy)._replace(columns=copy.columns.clone())
        copy.columns.zero_()
        return elsewhere

    monkeypatch.setattr(gelu_triton, "target", misplaced)
    with pytest.raises(UserError, match="layers in FP8: differs"):
        prove(device, TRITON, dataclasses.replace(BERT, layers=1))


@pytest.mark.parametrize(("capability", "has_fp8"), [((8, 0), False), ((8, 6), False), ((8, 9), True), ((10, 0), True)])
def test_fp8_is_never_chosen_and_a_card_without_it_is_named(capability, has_fp8, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA Card 9")
    assert hardware.choose_precision("auto", torch.device("cuda")) == "bf16"
    if has_fp8:
        assert hardware.choose_precision("fp8", torch.device("cuda")) == "fp8"
    else:
        with pytest.raises(UserError, match="the NVIDIA Card 9 has none"):
            hardware.choose_precision("fp8", torch.device("cuda"))
