"""The ways to compute each operation, among which tuning chooses. The untuned way comes first in each list."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bertforge.kernels.attention import torch_op
from bertforge.kernels.selection.self_check import LOCAL, Workload, function_of
from bertforge.kernels.sequences import Sequences
from bertforge.kernels.sets import TORCH, Kernels


@dataclass(frozen=True)
class Candidate:
    name: str  # stored in tuning.json, so it must say all that decides the result's bits
    function: Callable[..., Any]

    @property
    def is_pytorch(self) -> bool:
        """Then its dropout masks are not the reference's, and it keeps more for the backward pass."""
        return self.name.startswith("torch")


Candidates = dict[str, list[Candidate]]  # by the keys of OPERATIONS


def _tilings(function: Callable[..., Any], forwards: list[Any], backwards: list[Any]) -> list[Candidate]:
    # Each kernel is compiled once, whatever it is paired with.
    tile_sets = [backward._replace(forward=forward) for forward, backward in itertools.product(forwards, backwards)]
    return [Candidate(f"triton {tiles}", partial(function, tiles=tiles)) for tiles in tile_sets[1:]]


def _triton_variants(kernels: Kernels, work: Workload, seq_len: int) -> Candidates:
    # Imported late: on a CPU, Triton's interpreter must be switched on first.
    from bertforge.kernels.attention.tiles import alternatives, rotary_alternatives

    def sized(operation: str, key: str, unit: str, *sizes: int) -> list[Candidate]:
        function = getattr(kernels, operation)
        return [Candidate(f"triton {size} {unit}", partial(function, **{key: size})) for size in sizes]

    head = (work.hidden // work.heads, work.dtype.itemsize)
    variants = {
        "attend": _tilings(kernels.attend, *alternatives(*head, seq_len)),
        "rotary_attend": _tilings(kernels.rotary_attend, *rotary_alternatives(*head, is_local=False)),
        LOCAL: _tilings(kernels.rotary_attend, *rotary_alternatives(*head, is_local=True)),
        "project_add_norm": sized("project_add_norm", "per_thread", "a thread", 16, 4),
        "add_norm": sized("add_norm", "per_thread", "a thread", 16, 32),
        "expand": sized("expand", "rows", "rows", 8, 2),
        "gated_expand": sized("gated_expand", "block", "a program", 2048),
        "cross_entropy": [],
    }
    if "gated_expand" in work.operations:  # and `expand` is only in a head, too small a part to tune
        del variants["expand"]
    return {name: own for name, own in variants.items() if name in work.checked}


def _with_flash() -> dict[str, Callable[..., Any]]:
    """PyTorch's flash kernel in the place of ours."""
    from bertforge.kernels.rotary.triton_op import rotate

    rotary = partial(torch_op.rotary_attend, attention=torch_op.flash_attention, rotate=rotate)
    plain = partial(torch_op.attend, attention=torch_op.flash_attention)
    return {"attend": plain, "rotary_attend": rotary, LOCAL: rotary}


def candidates_for(
    kernels: Kernels, work: Workload, seq_len: int, device: torch.device, fp8: bool = False
) -> Candidates:
    """With PyTorch's set, as for kernels=torch, there is nothing else to choose."""
    operations = [name for name in work.checked if name != "layer_norm"]
    candidates = {name: [Candidate(kernels.name, function_of(kernels, name))] for name in operations}
    if kernels.name == "triton":
        flash = _with_flash() if device.type == "cuda" and work.dtype.itemsize == 2 else {}
        for name, variants in _triton_variants(kernels, work, seq_len).items():
            # Candidates are timed in 16 bits, which would hide that PyTorch's leave the casts to passes of their own.
            if not fp8 or name == "cross_entropy":
                candidates[name].append(Candidate("torch", function_of(TORCH, name)))
                candidates[name] += [Candidate("torch flash", flash[name])] if name in flash else []
            candidates[name] += variants
    return candidates


def with_candidates(kernels: Kernels, chosen: dict[str, Candidate]) -> Kernels:
    functions: dict[str, Any] = {operation: candidate.function for operation, candidate in chosen.items()}
    if local := functions.pop(LOCAL, None):
        functions["rotary_attend"] = partial(_by_window, functions.get("rotary_attend", kernels.rotary_attend), local)
    return dataclasses.replace(kernels, **functions)


def _by_window(
    global_attend: Callable[..., Tensor], local_attend: Callable[..., Tensor],
    x: Tensor, weight: Tensor, sequences: Sequences, heads: int, dropout: float, rotation: Tensor, window: int | None,
    kept: Tensor | None = None,
) -> Tensor:  # fmt: skip
    attend = global_attend if window is None else local_attend
    return attend(x, weight, sequences, heads, dropout, rotation, window, kept)
