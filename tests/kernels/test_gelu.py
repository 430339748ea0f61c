import pytest
import torch
import torch.nn.functional as F

from bertforge.kernels.gelu import triton_op as gelu_triton
from support.numerics import TOLERANCES, relative_error


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("rows", "width"), [(0, 64), (1, 53), (65, 512), (300, 1200)])
def test_outputs_and_gradients_match_float64(rows, width, dtype, device, monkeypatch):
    monkeypatch.setattr(gelu_triton, "_BACKWARD_PROGRAMS", 2)  # so that each takes several turns of its loop
    torch.manual_seed(rows)
    x, bias, d_out = ((2 * torch.randn(shape)).to(device, dtype) for shape in ((rows, width), width, (rows, width)))
    ours, exact = ([x.to(kind).requires_grad_(), bias.to(kind).requires_grad_()] for kind in (dtype, torch.float64))
    out, expected = gelu_triton.bias_gelu(*ours), F.gelu(exact[0] + exact[1])
    gradients = torch.autograd.grad(out, ours, d_out), torch.autograd.grad(expected, exact, d_out.double())
    for got, wanted in [(out, expected), *zip(*gradients, strict=True)]:
        assert got.dtype == dtype and relative_error(got, wanted) < TOLERANCES[dtype]


def test_no_value_or_slope_is_off_by_more_than_a_millionth(device):
    x = torch.linspace(-12, 12, 64 * 512).view(64, 512).to(device).requires_grad_()
    exact = x.detach().double().requires_grad_()
    out, expected = gelu_triton.bias_gelu(x, torch.zeros(512, device=device)), F.gelu(exact)
    torch.autograd.backward([out.sum(), expected.sum()])
    assert (out - expected).abs().max() < 1e-6 and (x.grad - exact.grad).abs().max() < 1e-6
