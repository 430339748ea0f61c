import pytest
import torch

from bertforge.kernels.layer_norm import triton_op as layer_norm_triton
from bertforge.kernels.layer_norm.torch_op import reference_layer_norm
from support.numerics import LENGTHS, TOLERANCES, relative_error


def check(rows, hidden, rate, dtype, device, optional=("input_bias", "residual")):
    torch.manual_seed(rows + hidden)
    shapes = {"x": (rows, hidden), "residual": (rows, hidden), "weight": hidden, "bias": hidden, "input_bias": hidden}
    names = ("x", "weight", "bias", *optional)
    inputs = {name: (torch.randn(shapes[name]) + 1).to(device, dtype).requires_grad_() for name in names}
    exact = {name: value.detach().cpu().double().requires_grad_() for name, value in inputs.items()}
    d_out = torch.randn(rows, hidden).to(device, dtype)
    with torch.random.fork_rng():
        expected = reference_layer_norm(**exact, eps=1e-12, dropout=rate)
    expected.backward(d_out.cpu().double())

    out = layer_norm_triton.layer_norm(**inputs, eps=1e-12, dropout=rate)
    out.backward(d_out)

    assert out.dtype == dtype
    assert relative_error(out, expected) < TOLERANCES[dtype]
    for name in names:
        assert relative_error(inputs[name].grad, exact[name].grad) < TOLERANCES[dtype], name


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("rows", [*LENGTHS, sum(LENGTHS)])
def test_outputs_and_gradients_match_float64(rows, rate, dtype, device):
    check(rows, 128, rate, dtype, device)


@pytest.mark.parametrize("hidden", [6, 100, 312, 768, 1024, 4096])
def test_any_width_matches_float64(hidden, device, monkeypatch):
    monkeypatch.setattr(layer_norm_triton, "_BACKWARD_PROGRAMS", 2)  # so that each takes several turns of its loop
    check(131, hidden, 0.2, torch.float32, device)


@pytest.mark.parametrize("optional", [(), ("input_bias",), ("residual",)])
@pytest.mark.parametrize("rows", [0, 17])
def test_bias_residual_and_rows_may_be_absent(optional, rows, device):
    check(rows, 64, 0.0, torch.float32, device, optional)


def test_inference_matches_training(device):
    x, weight, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 48), 48, 48))
    with torch.no_grad():
        inferred = layer_norm_triton.layer_norm(x, weight, bias, 1e-12)
    assert torch.equal(inferred, layer_norm_triton.layer_norm(x, weight, bias, 1e-12))
