import dataclasses

import numpy as np
import pytest
import torch

from bertforge.kernels.lamb.torch_op import LambStep, Segments, sum_of_squares
from bertforge.kernels.selection.self_check import check_lamb
from bertforge.kernels.sets import REFERENCE, TORCH
from bertforge.kernels.triton_set import TRITON
from support.numerics import TOLERANCES, relative_error

SETS = pytest.mark.parametrize("kernels", [TRITON, TORCH], ids=["triton", "torch"])


@SETS
@pytest.mark.parametrize("seed", range(6))
def test_random_layouts_match_float64_and_padding_stays_zero(seed, kernels, device):
    rng = np.random.default_rng(seed)
    edges = np.sort(rng.choice(np.arange(0, 3000, [1, 256][seed % 2]), 8, replace=False)).tolist()
    slices = [slice(edges[at], edges[at + 1]) for at in (0, 1, 3, 4, 6)]
    segments = Segments(slices, rng.permutation(7)[:5].tolist(), 7, device)
    segments.block = 256
    state = torch.zeros(4, 3000, device=device)
    for own in slices:
        state[:, own] = torch.from_numpy(rng.normal(size=(4, own.stop - own.start)))
    state[3].square_()
    state[0, slices[1]] = 0  # a tensor of zeros takes no trust ratio
    ours, exact, model = state.clone(), state.double(), torch.zeros(3000, device=device, dtype=torch.bfloat16)
    rule = (segments, seed + 1, 0.5, (0.9, 0.999), 1e-6, 0.01, seed < 4, id, 0.7)

    kernels.lamb(LambStep(*ours, *rule, model))
    REFERENCE.lamb(LambStep(*exact, *rule))

    for row in (0, 2, 3):
        assert relative_error(ours[row], exact[row]) < TOLERANCES[torch.float32]
        assert torch.equal(ours[row] == 0, exact[row] == 0)
    assert torch.equal(model, ours[0].bfloat16())


@SETS
def test_a_rank_that_holds_only_padding_still_joins_the_sum(kernels, device):
    sums = []
    rule = (1, 0.1, (0.9, 0.999), 1e-6, 0.01, True, sums.append)
    kernels.lamb(LambStep(*torch.zeros(4, 2, device=device), Segments([], [], 3, device), *rule))
    assert [one.tolist() for one in sums] == [[[0, 0]] * 3]


@pytest.mark.parametrize("change", [{"gradient_scale": 1.0}, {"trust_ratio": False}, {"model_weights": None}])
def test_the_start_up_check_catches_a_step_that_leaves_something_out(change, device):
    faulty = dataclasses.replace(TORCH, lamb=lambda step: TORCH.lamb(dataclasses.replace(step, **change)))
    assert "differs" in check_lamb(faulty, torch.bfloat16, device).problem


def test_a_long_sum_of_squares_keeps_its_later_terms():
    assert float(sum_of_squares(torch.full((30_000_001,), 0.1))) == pytest.approx(300_000.01, rel=1e-5)
