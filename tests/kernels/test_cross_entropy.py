import pytest
import torch

from bertforge.kernels.cross_entropy import torch_op as cross_entropy_torch
from bertforge.kernels.cross_entropy import triton_op as cross_entropy_triton
from support.numerics import TOLERANCES, relative_error


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("rows", "classes"), [(0, 64), (1, 7), (33, 4096), (40, 30528)])
@pytest.mark.parametrize("module", [cross_entropy_torch, cross_entropy_triton], ids=["torch", "triton"])
def test_losses_gradients_and_best_classes_match_float64(module, rows, classes, dtype, device):
    torch.manual_seed(rows)
    logits = (3 * torch.randn(rows, classes)).to(device, dtype)
    logits[:, -2:] = float("-inf")  # the vocabulary's padding
    targets, d_losses = torch.randint(classes - 2, (rows,), device=device), torch.rand(rows, device=device) + 1
    targets[1::7] = -1
    exact = logits.double().requires_grad_()
    expected, expected_best = cross_entropy_torch.reference_cross_entropy(exact, targets)
    expected.backward(d_losses.double())

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        losses, best = module.cross_entropy(logits.requires_grad_(), targets)
    losses.backward(d_losses)

    assert torch.equal(best, expected_best)
    assert relative_error(losses, expected) < TOLERANCES[torch.float32]
    assert relative_error(logits.grad, exact.grad) < TOLERANCES[dtype]
    assert all(x.data_ptr() == logits.data_ptr() for x in saved if x.numel() > rows), "the logits were copied"
