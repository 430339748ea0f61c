import pytest
import torch
import torch.nn.functional as F

from bertforge.kernels import layer_norm_torch, layer_norm_triton
from bertforge.kernels.dropout import DropoutDraw, dropout
from support.numerics import LENGTHS, TOLERANCES, relative_error
from support.philox import feature_mask, philox


def reference(draw, x, scale, shift, bias=0.0, residual=0.0):
    kept = (x + bias) * feature_mask(draw, *x.shape) / (1 - draw.threshold / 65536)
    return F.layer_norm(kept + residual, x.shape[1:], scale, shift, 1e-12)


def check(layer_norm, rows, hidden, rate, dtype, device, optional=("bias", "residual")):
    torch.manual_seed(rows + hidden)
    shapes = {"x": (rows, hidden), "residual": (rows, hidden), "scale": hidden, "shift": hidden, "bias": hidden}
    names = ("x", "scale", "shift", *optional)
    inputs = {name: (torch.randn(shapes[name]) + 1).to(device, dtype).requires_grad_() for name in names}
    exact = {name: value.detach().cpu().double().requires_grad_() for name, value in inputs.items()}
    d_out = torch.randn(rows, hidden).to(device, dtype)
    with torch.random.fork_rng():
        expected = reference(DropoutDraw.new(rate), **exact)
    expected.backward(d_out.cpu().double())

    out = layer_norm(**inputs, eps=1e-12, dropout=rate)
    out.backward(d_out)

    assert out.dtype == dtype
    assert relative_error(out, expected) < TOLERANCES[dtype]
    for name in names:
        assert relative_error(inputs[name].grad, exact[name].grad) < TOLERANCES[dtype], name


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("rows", [*LENGTHS, sum(LENGTHS)])
def test_outputs_and_gradients_match_float64(rows, rate, dtype, device):
    check(layer_norm_triton.layer_norm, rows, 128, rate, dtype, device)


@pytest.mark.parametrize("hidden", [6, 100, 312, 768, 1024, 4096])
def test_any_width_matches_float64(hidden, device, monkeypatch):
    monkeypatch.setattr(layer_norm_triton, "_BACKWARD_PROGRAMS", 2)  # so that each takes several turns of its loop
    check(layer_norm_triton.layer_norm, 131, hidden, 0.2, torch.float32, device)


@pytest.mark.parametrize("optional", [(), ("bias",), ("residual",)])
@pytest.mark.parametrize("layer_norm", [layer_norm_torch.layer_norm, layer_norm_triton.layer_norm])
@pytest.mark.parametrize("rows", [0, 17])
def test_bias_residual_and_rows_may_be_absent(layer_norm, optional, rows, device):
    check(layer_norm, rows, 64, 0.0, torch.float32, device, optional)


def test_inference_matches_training(device):
    x, scale, shift = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 48), 48, 48))
    with torch.no_grad():
        inferred = layer_norm_triton.layer_norm(x, scale, shift, 1e-12)
    assert torch.equal(inferred, layer_norm_triton.layer_norm(x, scale, shift, 1e-12))


def test_the_reference_philox_gives_the_published_known_answer():
    assert philox(0x243F6A88, 0x85A308D3, key=0x13198A2E) == (0xBEDBBE6B, 0xE4C770B3)  # Random123's test vector


def test_host_dropout_keeps_the_mean_in_every_lane_and_masks_its_gradient():
    torch.manual_seed(0)
    x = torch.ones(50_001, 4, requires_grad=True)
    out = dropout(x, 0.1)
    out.sum().backward()
    assert (out == 0).float().mean(0).tolist() == pytest.approx([0.1] * 4, abs=0.005)
    assert out.mean().item() == pytest.approx(1, abs=0.003)
    assert torch.equal(x.grad, out)
