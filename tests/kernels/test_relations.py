import numpy as np
import pytest
import torch

from bertforge.kernels import relations
from bertforge.kernels.sequences import Sequences
from support.numerics import TOLERANCES, relative_error
from support.relations import plain_relation_loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(4))
def test_the_loss_and_its_gradient_are_the_plain_ones_in_float64(seed, dtype, device, monkeypatch):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    monkeypatch.setitem(relations.MOST_SCORES, device.type, int(rng.choice([1, 50_000])))
    lengths, heads = rng.permutation([1, 64, 65, *rng.integers(2, 100, 4)]), int(rng.integers(1, 5))
    student, teacher = (torch.randn(lengths.sum(), 3 * heads * size).to(dtype) for size in rng.integers(1, 20, 2))

    ours = student.to(device, copy=True).requires_grad_()
    loss = relations.relation_loss(ours, teacher.to(device), Sequences(lengths, device), heads)
    (0.3 * loss).backward()

    plain = student.double().requires_grad_()
    rows = zip(plain.split(lengths.tolist()), teacher.double().split(lengths.tolist()), strict=True)
    expected = sum(plain_relation_loss(own.chunk(3, 1), wanted.chunk(3, 1), heads) for own, wanted in rows)
    (0.3 * expected).backward()
    assert relative_error(loss, expected) < TOLERANCES[torch.float32]
    assert relative_error(ours.grad, plain.grad) < TOLERANCES[dtype]
