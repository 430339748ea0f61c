"""The FP8 linear layer, against float64 on the same rounded operands."""

import numpy as np
import pytest
import torch

from bertforge.kernels.fp8.operands import E4M3, E5M2
from bertforge.kernels.fp8.scales import Matrix, Scales
from bertforge.kernels.linear import GradientSum, attach_sum, linear
from bertforge.kernels.sets import TORCH
from bertforge.kernels.triton_set import TRITON
from support.numerics import TOLERANCES, relative_error

each_set = pytest.mark.parametrize("casts", [TRITON.fp8, TORCH.fp8], ids=["triton", "torch"])


def rounded(x, format):
    scale = format.peak_from / 2 ** np.floor(np.log2(x.abs().max().item())) if x.numel() else 1
    return (x.detach().cpu().float() * scale).to(format.dtype).double() / scale


def random(device, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, torch.bfloat16).requires_grad_() for shape in shapes]


def scales_of(weight, casts, **options):
    return Scales({"weight": Matrix(weight, None)}, casts, weight.device, **options)


@each_set
@pytest.mark.parametrize("tokens", [0, 1, 15, 16, 17, 128, 301])
def test_any_count_of_tokens_matches_float64(casts, tokens, device):
    x, weight, bias, d_out = random(device, (tokens, 48), (80, 48), 80, (tokens, 80))
    with scales_of(weight, casts).step():
        out = linear(x, weight, bias)
        gradients = torch.autograd.grad(out, [x, weight, bias], d_out)
    x8, weight8, d_out8 = rounded(x, E4M3), rounded(weight, E4M3), rounded(d_out, E5M2)
    expected = [x8 @ weight8.T + bias.cpu().double(), d_out8 @ weight8, d_out8.T @ x8, d_out.double().sum(0)]
    for got, wanted in zip([out, *gradients], expected, strict=True):
        assert got.dtype == torch.bfloat16 and relative_error(got, wanted) < TOLERANCES[torch.bfloat16]


@each_set
def test_padding_adds_nothing_to_the_weights_gradient(casts, device):
    """Small integers, so that every sum is exact. Memory that no kernel writes holds NaN here."""
    torch.manual_seed(0)
    x, weight, d_out = (torch.randint(-1, 2, shape).to(device).bfloat16() for shape in ((131, 16), (32, 16), (131, 32)))
    attach_sum(weight.requires_grad_(), total := GradientSum(torch.ones(32, 16, device=device)))
    with scales_of(weight, casts).step():
        linear(x, weight).backward(d_out)
    assert torch.equal(total.values, 1 + d_out.float().T @ x.float()) and weight.grad is None


@pytest.mark.parametrize(("keeps_weights", "casts_a_step"), [(True, 1), (False, 6)])
def test_a_weight_is_cast_once_a_step_and_anew_in_the_next(keeps_weights, casts_a_step, device):
    x, weight = random(device, (5, 16), (32, 16))
    scales, outputs = scales_of(weight, TORCH.fp8, keeps_weights=keeps_weights), []
    for _ in range(2):
        with scales.step():
            for _ in range(3):
                (out := linear(x, weight)).sum().backward()
        assert scales.measurements().counts[0, :, 2].tolist() == [3 * 5 * 16, casts_a_step * 32 * 16, 3 * 5 * 32]
        outputs.append(out)
        weight.data.neg_()
    assert torch.equal(outputs[0], -outputs[1])
    assert torch.equal(linear(x, weight), torch.nn.functional.linear(x, weight)), "outside a step it is bf16"


def test_scales_follow_a_peak_up_at_once_and_down_slowly(device):
    x, weight = random(device, (5, 16), (32, 16))
    scales, peak = scales_of(weight, TORCH.fp8), x.abs().max().item()

    def saturated(factor):
        with scales.step():
            linear(x * factor, weight).sum().backward()
        peaks, counts = scales.measurements()
        scales.update(peaks.cpu().numpy())
        return int(counts[0, 0, 0])

    assert saturated(1) == 0 and saturated(1.5) == 0 and saturated(16) > 0 and saturated(16) == 0
    assert saturated(torch.nan) == saturated(0) == 0 and scales.peaks[0, 0] == 16 * peak
    for _ in range(32):
        saturated(1)
    assert scales.peaks[0, 0] == pytest.approx(8 * peak)
