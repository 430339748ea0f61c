"""Muon's iteration. Whole runs of each optimizer are in distributed/test_zero.py."""

import pytest
import torch

from bertforge.train.optim.muon import orthogonalized
from support.numerics import relative_error


@pytest.mark.parametrize("shape", [(48, 48), (32, 128), (128, 32)])
def test_muon_in_bf16_is_near_the_polynomial_of_the_singular_values(shape):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape) * torch.tensor([1e-5, 1, 1e4])[:, None, None]
    u, values, v = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    for got, wanted in zip(orthogonalized(matrices, torch.bfloat16), (u * values[:, None]) @ v, strict=True):
        assert got.dtype == torch.bfloat16 and relative_error(got, wanted) < 0.05
