import pytest
import torch
import torch.nn.functional as F

from bertforge.kernels import gelu_triton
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
