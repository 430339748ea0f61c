"""Checking a set of kernels against their references, on the device and at the sizes that a run will use."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertforge.kernels.interface import IGNORED, Kernels
from bertforge.kernels.reference import REFERENCE
from bertforge.kernels.sequences import Sequences

# On the relative error of a whole tensor. An operation here includes a matrix product, and so rounds several times.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_LENGTHS = np.array([1, 17, 64, 0, 273])  # the last takes a loop through all the stages of its pipeline


@dataclass(frozen=True)
class Workload:
    """What decides which variants of the kernels are compiled."""

    hidden: int
    heads: int
    intermediate: int
    classes: int
    dropout: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Verdict:
    name: str
    error: float
    problem: str | None

    def __str__(self) -> str:
        return f"{self.name}: {self.problem or f'agrees with its reference to {self.error:.1e}'}"


def _cases(work: Workload, device: torch.device) -> Iterator[tuple[str, str, list[Any]]]:
    """(name, operation, arguments)"""
    tokens, hidden = int(_LENGTHS.sum()), work.hidden

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    def linear(outputs: int) -> list[Tensor]:
        return [random(tokens, hidden), random(outputs, hidden) / hidden**0.5, random(outputs) / 2]

    norm = [random(hidden), random(hidden), 1e-12]
    for rate in sorted({0.0, work.dropout}):  # validation runs without dropout
        detail = " with dropout" if rate else ""
        yield f"attention{detail}", "attend", [*linear(3 * hidden), Sequences(_LENGTHS, device), work.heads, rate]
        yield f"fused LayerNorm{detail}", "project_add_norm", [*linear(hidden), rate, random(tokens, hidden), *norm]
    yield "LayerNorm", "layer_norm", [random(tokens, hidden), *norm]
    yield "bias-GELU", "expand", linear(work.intermediate)
    targets = torch.randint(work.classes, (33,), device=device).index_fill(0, torch.tensor([5], device=device), IGNORED)
    yield "cross-entropy", "cross_entropy", [random(33, work.classes) * 3, targets]


def _results(
    operation: Callable[..., Any], arguments: list[Any], rounding: torch.dtype, dtype: torch.dtype
) -> list[Tensor]:
    """Outputs and gradients, with the same dropout masks and output gradient on every call."""
    arguments = [
        value.to(rounding).to(dtype, copy=True).requires_grad_()
        if torch.is_tensor(value) and value.is_floating_point()
        else value
        for value in arguments
    ]
    torch.manual_seed(1)
    outputs = operation(*arguments)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    leaves = [value for value in arguments if torch.is_tensor(value) and value.requires_grad]
    with torch.no_grad():  # a kernel may skip work, and so be another variant, when nothing needs a gradient
        torch.manual_seed(1)
        inferred = operation(*arguments)
    reached = [output for output in outputs if output.requires_grad]
    d_outputs = [torch.randn(output.shape, device=output.device).to(rounding).to(output.dtype) for output in reached]
    gradients = torch.autograd.grad(reached, leaves, d_outputs)
    return [*outputs, inferred if torch.is_tensor(inferred) else inferred[0], *gradients]


def check_kernels(kernels: Kernels, work: Workload, device: torch.device) -> list[Verdict]:
    """Leaves PyTorch's generators as they were."""
    verdicts = []
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(0)
        for name, operation, arguments in list(_cases(work, device)):
            try:
                expected = _results(getattr(REFERENCE, operation), arguments, work.dtype, torch.float64)
                actual = _results(getattr(kernels, operation), arguments, work.dtype, work.dtype)
                errors = [
                    (got - wanted).double().norm() / wanted.double().norm()
                    for got, wanted in zip(actual, expected, strict=True)
                ]
                error = float(torch.stack(errors).detach().max())
                problem = None if error <= TOLERANCES[work.dtype] else f"differs from its reference by {error:.1e}"
            except Exception as failure:  # the compiler, its C helper and the driver each raise their own kinds
                lines = str(failure).strip().splitlines() or [""]
                error, problem = float("nan"), f"could not run ({type(failure).__name__}: {lines[-1][:200]})"
            verdicts.append(Verdict(name, error, problem))
    return verdicts
