"""Checking the casts to FP8 on a device, bit for bit."""

import torch
from torch import Tensor

from bertforge.kernels.fp8.operands import E4M3, E5M2, Operand
from bertforge.kernels.fp8.product import Casts
from bertforge.kernels.selection.self_check import CheckResult, judge


def check_casts(casts: Casts, device: torch.device) -> CheckResult:
    """Of every bf16 value but NaN, against `Tensor.to` on the host."""

    def compute() -> tuple[list[Tensor], list[Tensor]]:
        x = torch.arange(-(2**15), 2**15, device="cpu").short().view(torch.bfloat16).view(256, 256)
        x, actual, expected = x.masked_fill(x.isnan(), 0), [], []
        for format in (E4M3, E5M2):
            rows = casts.cast(x.to(device), Operand.new(format, device, peak=format.peak_from)).rows
            wanted = x.float().clamp(-format.largest, format.largest).to(format.dtype)
            actual += [rows, casts.transpose(rows)]
            expected += [wanted, wanted.T]
        return [one.view(torch.uint8).cpu().int() for one in actual], [one.view(torch.uint8).int() for one in expected]

    return judge("casts to FP8", 0.0, compute)
