"""The masks' statistics. The kernels' own tests show that they draw exactly these masks."""

import numpy as np
import pytest
import torch

from bertforge.kernels.dropout.torch_op import DropoutRng, dropout, feature_mask, philox, score_mask


def assert_independent(first, second):
    """Within five standard errors of no correlation."""
    assert abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 5 / first.numel() ** 0.5


def test_philox_gives_the_published_known_answer():
    assert philox(0x243F6A88, 0x85A308D3, key=0x13198A2E) == (0xBEDBBE6B, 0xE4C770B3)  # Random123's test vector


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("make", [lambda rng: score_mask(rng, 8, 77, 384), lambda rng: feature_mask(rng, 1024, 1024)])
def test_a_mask_has_its_rate_and_no_pattern_along_any_axis(make, rate):
    torch.manual_seed(0)
    mask = make(DropoutRng.new(rate))
    assert 1 - mask.double().mean().item() == pytest.approx(rate, abs=0.0015)
    for axis in range(mask.ndim):
        for shift in (1, 2, 3, 4, 8, 16, 32, 64):
            if (rest := mask.shape[axis] - shift) > 0:
                assert_independent(mask.narrow(axis, 0, rest), mask.narrow(axis, shift, rest))
    assert_independent(mask, make(DropoutRng.new(rate)))


def test_two_sequences_of_a_batch_have_independent_masks():
    rng = DropoutRng(2**40 + 1, 6554)
    assert_independent(score_mask(rng, 8, 0, 128), score_mask(rng, 8, 128, 128))


def test_host_dropout_keeps_the_mean_in_every_lane_and_masks_its_gradient():
    torch.manual_seed(0)
    x = torch.ones(50_001, 4, requires_grad=True)
    out = dropout(x, 0.1)
    out.sum().backward()
    assert (out == 0).float().mean(0).tolist() == pytest.approx([0.1] * 4, abs=0.005)
    assert out.mean().item() == pytest.approx(1, abs=0.003)
    assert torch.equal(x.grad, out)
