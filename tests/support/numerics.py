import torch

# Relative error of a whole tensor against float64: a few roundings of each type (2**-24, 2**-11 and 2**-8).
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
LENGTHS = [1, 17, 63, 64, 65, 127, 129, 511, 512]


def relative_error(actual, expected, floor=0.0):
    """`floor` is the least root mean square to divide by, for results that are zero in exact arithmetic."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    error = float((actual - expected).norm() / max(float(expected.norm()), floor * expected.numel() ** 0.5, 1e-300))
    print(f"relative error {error:.1e}")  # pytest shows these on a failure, and they tell rounding from a bug
    return error
