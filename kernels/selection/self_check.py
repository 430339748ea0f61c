"""Checking kernels against their references, on the device and at the sizes that a run will use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertforge.kernels.cross_entropy.torch_op import IGNORED
from bertforge.kernels.lamb.torch_op import LambStep, Segments
from bertforge.kernels.linear import add_product
from bertforge.kernels.rotary.torch_op import rotation_table
from bertforge.kernels.sequences import Sequences
from bertforge.kernels.sets import REFERENCE, Kernels

# On the relative error of a whole tensor. An operation here includes a matrix product, and so rounds several times.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LOCAL = "local_attend"  # `rotary_attend` with a window, which has kernels of its own to check and tune
OPERATIONS = {
    "attend": "attention",
    "project_add_norm": "fused LayerNorm",
    "layer_norm": "LayerNorm",
    "expand": "bias-GELU",
    "cross_entropy": "cross-entropy",
    "rotary_attend": "rotary attention",
    LOCAL: "local attention",
    "add_norm": "residual LayerNorm",
    "gated_expand": "GeGLU",
}
POST_NORM_OPERATIONS = ("attend", "project_add_norm", "layer_norm", "expand", "cross_entropy")  # BERT's
PRE_NORM_OPERATIONS = ("rotary_attend", "add_norm", "gated_expand", "layer_norm", "expand", "cross_entropy")
_WITH_DROPOUT = ("attend", "project_add_norm", "rotary_attend", LOCAL, "add_norm")
LONGEST = 273  # takes a loop through all the stages of its pipeline


@dataclass(frozen=True)
class Workload:
    """What decides which variants of the kernels are compiled."""

    hidden: int
    heads: int
    intermediate: int
    classes: int
    dropout: float
    dtype: torch.dtype
    operations: tuple[str, ...] = POST_NORM_OPERATIONS  # those of `Kernels` that the model uses
    window: int | None = None  # of `rotary_attend` in the local layers, if there are any
    has_biases: bool = True  # in `layer_norm` and `expand`

    @property
    def checked(self) -> tuple[str, ...]:
        """The keys of OPERATIONS that concern the model."""
        return self.operations if self.window is None else (LOCAL, *self.operations)


def function_of(kernels: Kernels, operation: str) -> Callable[..., Any]:
    return getattr(kernels, "rotary_attend" if operation == LOCAL else operation)


@dataclass(frozen=True)
class CheckResult:
    name: str
    error: float
    problem: str | None

    def __str__(self) -> str:
        return f"{self.name}: {self.problem or f'agrees with its reference to {self.error:.1e}'}"


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Leaves PyTorch's generators as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(seed)
        yield


def describe_failure(failure: Exception) -> str:
    lines = str(failure).strip().splitlines() or [""]
    return f"could not run ({type(failure).__name__}: {lines[-1][:200]})"


def judge(name: str, tolerance: float, compute: Callable[[], tuple[list[Tensor], list[Tensor]]]) -> CheckResult:
    """`compute` gives (actual, expected)."""
    try:
        errors = [
            (got - wanted).double().norm() / wanted.double().norm().clamp(min=1e-30)
            for got, wanted in zip(*compute(), strict=True)
        ]
        error = float(torch.stack(errors).detach().max())
    except Exception as failure:  # the compiler, its C helper and the driver each raise their own kinds
        return CheckResult(name, float("nan"), describe_failure(failure))
    return CheckResult(name, error, None if error <= tolerance else f"differs from its reference by {error:.1e}")


def random_arguments(
    operation: str, work: Workload, lengths: np.ndarray, scored: int, dropout: float, device: torch.device
) -> list[Any]:
    """For sequences of these lengths, of whose tokens `scored` reach the loss."""
    tokens, hidden = int(lengths.sum()), work.hidden

    def random(*shape: int, deviation: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=device) * deviation).to(work.dtype).requires_grad_()

    def linear(outputs: int) -> list[Tensor]:
        return [random(tokens, hidden), random(outputs, hidden, deviation=hidden**-0.5)]

    def bias(outputs: int, deviation: float = 0.5) -> Tensor | None:
        return random(outputs, deviation=deviation) if work.has_biases else None

    if operation == "attend":
        return [*linear(3 * hidden), bias(3 * hidden), Sequences(lengths, device), work.heads, dropout]
    if operation in ("rotary_attend", LOCAL):
        positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        rotation = rotation_table(positions, hidden // work.heads, 10_000.0)
        window = work.window if operation == LOCAL else None
        return [*linear(3 * hidden), Sequences(lengths, device), work.heads, dropout, rotation, window]
    if operation == "expand":
        width = hidden if "gated_expand" in work.operations else work.intermediate  # beside that, only heads use it
        return [*linear(width), bias(width)]
    if operation == "gated_expand":
        return linear(2 * work.intermediate)
    if operation == "add_norm":
        return [random(tokens, hidden), random(tokens, hidden), dropout, random(hidden), 1e-5]
    if operation == "cross_entropy":
        targets = torch.randint(work.classes, (scored,), device=device)
        targets[5:6].fill_(IGNORED)
        return [random(scored, work.classes, deviation=3), targets]
    norm = [random(tokens, hidden), random(hidden), bias(hidden, 1.0), 1e-12]
    return norm if operation == "layer_norm" else [*linear(hidden), bias(hidden), dropout, *norm]


def needing_gradients(values: Any) -> list[Tensor]:
    values = [values] if torch.is_tensor(values) else values
    return [value for value in values if torch.is_tensor(value) and value.requires_grad]


class Case:
    """An operation's random inputs, and the outputs and gradients that its float64 reference gives on them."""

    def __init__(
        self, operation: str, work: Workload, dropout: float, device: torch.device, longest: int = LONGEST,
        has_branch: bool = True,
    ) -> None:  # fmt: skip
        self._operation, self._dtype, self._device = operation, work.dtype, device
        self._name = OPERATIONS[operation] + (" with dropout" if dropout else "")
        self.dropout = dropout
        lengths = np.minimum([1, 17, 64, 0, longest], longest)
        with seeded(0, device):
            self._arguments = random_arguments(operation, work, lengths, 33, dropout, device)
        if not has_branch:
            self._name, self._arguments[1] = f"{self._name} with no branch", None

    def _results(self, function: Callable[..., Any], dtype: torch.dtype) -> list[Tensor]:
        """With the same dropout masks and output gradient on every call."""
        arguments = [
            value.detach().to(dtype, copy=True).requires_grad_() if needing_gradients([value]) else value
            for value in self._arguments
        ]
        # A kernel may skip work, and so be another variant, when nothing needs a gradient.
        with seeded(1, self._device), torch.no_grad():
            inferred = function(*arguments)
        with seeded(1, self._device):
            outputs = function(*arguments)
        with seeded(2, self._device):
            reached = needing_gradients(outputs)
            d_outputs = [torch.randn(one.shape, device=one.device).to(self._dtype).to(one.dtype) for one in reached]
            gradients = torch.autograd.grad(reached, needing_gradients(arguments), d_outputs)
        return [outputs, inferred, *gradients] if torch.is_tensor(outputs) else [*outputs, inferred[0], *gradients]

    @cached_property
    def _expected(self) -> list[Tensor]:
        return self._results(function_of(REFERENCE, self._operation), torch.float64)

    def check(self, function: Callable[..., Any]) -> CheckResult:
        tolerance = TOLERANCES[self._dtype]
        return judge(self._name, tolerance, lambda: (self._results(function, self._dtype), self._expected))


def cases_of(operation: str, work: Workload, device: torch.device, longest: int = LONGEST) -> list[Case]:
    # Validation runs without dropout.
    rates = sorted({0.0, work.dropout}) if operation in _WITH_DROPOUT else [0.0]
    if operation == LOCAL and work.window is not None:  # past both edges of the window, if the reference can afford it
        longest = max(longest, min(2 * work.window + 17, 4 * LONGEST))
    cases = [Case(operation, work, rate, device, longest) for rate in rates]
    if operation == "add_norm":
        cases.append(Case(operation, work, 0.0, device, longest, has_branch=False))
    return cases


def _lamb_results(
    lamb: Callable[[LambStep], None], dtype: torch.dtype, model_dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    segments = Segments([slice(0, 3), slice(3, 70_001), slice(70_010, 70_500)], [2, 0, 1], 3, device)
    with seeded(0, device):
        state = list(torch.randn(4, 70_512, device=device).to(dtype))
    weights, _, exp_avg, exp_avg_sq = state
    exp_avg_sq.square_()
    before, model_weights, results = weights.clone(), weights.to(model_dtype, copy=True), []
    for trust_ratio in (True, False):
        rule = (3, 0.1, (0.9, 0.99), 1e-6, 0.01, trust_ratio)
        lamb(LambStep(weights, state[1].clone(), exp_avg, exp_avg_sq, segments, *rule, id, 0.5, model_weights))
        for own in segments.slices:
            is_copied = model_weights[own] == weights[own].to(model_dtype)
            results += [weights[own] - before[own], exp_avg[own].clone(), exp_avg_sq[own].clone(), is_copied.double()]
    return results


def check_lamb(kernels: Kernels, model_dtype: torch.dtype, device: torch.device) -> CheckResult:
    actual = partial(_lamb_results, kernels.lamb, torch.float32, model_dtype, device)
    expected = partial(_lamb_results, REFERENCE.lamb, torch.float64, model_dtype, device)
    return judge("LAMB", TOLERANCES[torch.float32], lambda: (actual(), expected()))


def check_summed_product(dtype: torch.dtype, device: torch.device) -> CheckResult:
    """To fp32's tolerance, since nothing may be rounded to 16 bits on the way."""

    def compute() -> tuple[list[Tensor], list[Tensor]]:
        with seeded(0, device):
            total, d_out, x = (torch.randn(shape, device=device) for shape in ((96, 64), (201, 96), (201, 64)))
        d_out, x = d_out.to(dtype), x.to(dtype)
        expected = total + d_out.double().T @ x.double()
        add_product(total, d_out.T, x)
        return [total], [expected]

    return judge("products summed into fp32", TOLERANCES[torch.float32], compute)


def check_operations(kernels: Kernels, work: Workload, device: torch.device) -> list[CheckResult]:
    return [case.check(function_of(kernels, name)) for name in work.checked for case in cases_of(name, work, device)]


def check_kernels(kernels: Kernels, work: Workload, device: torch.device) -> list[CheckResult]:
    return [*check_operations(kernels, work, device), check_lamb(kernels, work.dtype, device)]
