"""Both ways of casting to FP8, against `Tensor.to`."""

import numpy as np
import pytest
import torch

from bertforge.kernels.fp8.operands import E4M3, E5M2, PEAK, SATURATED, UNDERFLOWED, Operand, padded, scales_for
from bertforge.kernels.sets import TORCH
from bertforge.kernels.triton_set import TRITON

each_format = pytest.mark.parametrize("format", [E4M3, E5M2], ids=["e4m3", "e5m2"])
each_set = pytest.mark.parametrize("casts", [TRITON.fp8, TORCH.fp8], ids=["triton", "torch"])


def bits(x):
    return x.cpu().view(torch.uint8)


def totals(operand):
    statistics = operand.statistics.cpu()
    peak = statistics[:, PEAK].max().int().view(torch.float32)
    return float(peak), int(statistics[:, SATURATED].sum()), int(statistics[:, UNDERFLOWED].sum())


@each_set
@each_format
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about infinities
@pytest.mark.parametrize("scale", [1.0, 2.0**-9, 2.0**20])
def test_every_bf16_value_is_cast_as_pytorch_casts_it(casts, format, scale, device):
    """That includes each tie, subnormal, zero and infinity. Past its range, `Tensor.to` need not saturate."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.bfloat16).view(256, 256)
    got = casts.cast(x.to(device), Operand.new(format, device, peak=format.peak_from / scale)).rows.cpu()
    scaled = x.float() * scale
    in_range, beyond = scaled.abs() <= format.largest, scaled.abs() > format.largest
    assert torch.equal(bits(got)[in_range], bits(scaled.to(format.dtype))[in_range])
    assert torch.equal(got.float()[beyond], scaled.sign()[beyond] * torch.finfo(format.dtype).max)
    assert torch.equal(got.float().isnan(), x.isnan())


@each_format
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_way_through_fp16_that_triton_takes_on_sm_89_rounds_no_bf16_value_twice(format):
    """It first rounds towards zero. A scaled bf16 value is still a bf16 value."""
    x = torch.arange(2**15 - 2**7).short().view(torch.bfloat16).float().numpy()  # from 0 to the largest
    nearest = x.astype(np.float16)
    towards_zero = np.where(nearest > x, np.nextafter(nearest, np.float16(0)), nearest)
    once, twice = (
        torch.from_numpy(one).float().clamp(max=format.largest).to(format.dtype) for one in (x, towards_zero)
    )
    assert torch.equal(bits(once), bits(twice))


@each_set
@pytest.mark.parametrize("seed", range(12))
def test_any_shape_gives_its_transpose_with_zeros_as_padding_and_its_statistics(casts, seed, device):
    rng, format = np.random.default_rng(seed), (E4M3, E5M2)[seed % 2]
    tokens = [0, 1, 127, 128, 129][seed] if seed < 5 else int(rng.integers(2, 400))
    width = 16 * int(rng.integers(1, 14))
    values = rng.standard_normal((tokens, width)) * 2.0 ** rng.integers(-32, 9, (tokens, width))
    x, operand = (
        torch.from_numpy(values * (rng.random(values.shape) < 0.9)).bfloat16(),
        Operand.new(format, device, peak=3.0),
    )
    copy = casts.cast(x.to(device), operand)

    scaled = x.float() * format.peak_from / 2
    expected = scaled.clamp(-format.largest, format.largest).to(format.dtype)
    assert torch.equal(bits(copy.rows), bits(expected))
    for columns in (casts.transpose(copy.rows), *([] if copy.columns is None else [copy.columns])):
        assert columns.shape == (width, padded(tokens)) and columns.shape[1] % 16 == 0 and columns.is_contiguous()
        assert torch.equal(bits(columns)[:, :tokens], bits(expected).T) and not bits(columns)[:, tokens:].any()
    lost = (scaled.abs() > format.largest).sum(), ((expected.float() == 0) & (x != 0)).sum()
    assert totals(operand) == (x.abs().max() if tokens else 0, *lost) and operand.values_cast == x.numel()


@each_set
@each_format
def test_with_no_history_nothing_saturates(casts, format, device):
    x = (torch.randn(40, 32) * 1e-7).to(device, torch.bfloat16)
    copy = casts.cast(x, operand := Operand.new(format, device))
    assert format.peak_from <= copy.rows.float().abs().max() <= 2 * format.peak_from and totals(operand)[1] == 0


def test_a_scale_is_a_power_of_two_whatever_the_peak():
    peaks = torch.tensor([0, 1e-45, 1e-20, 0.999, 1, 1.999, 3e38, torch.inf])
    inverse, scale = scales_for(peaks, 128.0).T[:2]
    assert (torch.frexp(scale).mantissa == 0.5).all() and (inverse * scale == 1).all()
    assert all(128 <= scaled < 256 for scaled in (peaks * scale)[2:6])
