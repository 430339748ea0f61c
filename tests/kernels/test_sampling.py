import numpy as np
import pytest
import torch

from bertforge.kernels.sampling import sample


@pytest.mark.parametrize("temperature", [1.0, 0.5, 2.0])
@pytest.mark.parametrize("seeds", ["consecutive", "random"])
def test_samples_follow_the_softmax_and_never_hit_the_padding(temperature, seeds):
    torch.manual_seed(0)
    logits, draws = torch.cat([0.7 * torch.randn(150), torch.full((42,), -torch.inf)]), 30_000
    seeds = torch.arange(draws) if seeds == "consecutive" else torch.randint(-(2**63), 2**63 - 1, (draws,))
    counts = torch.bincount(sample(logits.expand(draws, -1).contiguous(), seeds, temperature), minlength=192)
    assert counts[150:].sum() == 0
    expected = draws * (logits[:150].double() / temperature).softmax(0)
    chi_square = float(((counts[:150] - expected) ** 2 / expected).sum())
    assert abs(chi_square - 149) < 4 * np.sqrt(2 * 149)


def test_a_sample_depends_on_its_own_seed_and_not_on_the_other_rows_or_on_rounding():
    torch.manual_seed(0)
    logits, seeds, order = 0.1 * torch.randn(500, 4096), torch.randint(2**62, (500,)), torch.randperm(500)[:300]
    drawn = sample(logits, seeds)
    assert torch.equal(sample(logits[order] + 1e-6 * torch.randn(300, 4096), seeds[order]), drawn[order])
    assert (sample(logits, seeds + 1) == drawn).sum() < 5
    assert sample(logits[:0], seeds[:0]).shape == (0,)
