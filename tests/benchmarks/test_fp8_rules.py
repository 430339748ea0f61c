import pytest
import torch

from benchmarks.pretend_cuda.fp8_rules import check_fp8_product


def fp8(rows, columns, dtype=torch.float8_e4m3fn):
    return torch.zeros(rows, columns, dtype=dtype)


def check(left=None, right=None, scale_at=4, bias_at=0):
    left, right = fp8(5, 32) if left is None else left, fp8(48, 32).T if right is None else right
    scales, bias = torch.ones(8), torch.zeros(64).bfloat16()[bias_at : bias_at + right.shape[1]]
    arguments = (left, right, scales[0], scales[scale_at], bias, None, torch.bfloat16)
    check_fp8_product(torch.ops.aten._scaled_mm.default, arguments, {})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"right": fp8(32, 48)}, "col_major"),
        ({"left": fp8(32, 16).T}, "row_major"),
        ({"left": fp8(5, 24), "right": fp8(48, 24).T}, "divisible by 16"),
        ({"left": fp8(5, 32, torch.float8_e5m2), "right": fp8(48, 32, torch.float8_e5m2).T}, "E5M2 by E5M2"),
        ({"left": fp8(5, 40)[:, :32]}, "not aligned"),
        ({"scale_at": 1}, "not aligned"),
        ({"bias_at": 8}, "not aligned"),
    ],
)
def test_the_pretend_gpu_refuses_what_cuda_would(change, words):
    check()
    with pytest.raises(RuntimeError, match=words):
        check(**change)
