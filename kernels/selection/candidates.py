"""The ways to compute each operation, among which tuning chooses. The untuned way comes first in each list."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from bertforge.kernels.attention import torch_op
from bertforge.kernels.selection.self_check import Workload
from bertforge.kernels.sets import TORCH, Kernels


@dataclass(frozen=True)
class Candidate:
    name: str  # stored in tuning.json, so it must say all that decides the result's bits
    function: Callable[..., Any]

    @property
    def is_pytorch(self) -> bool:
        """Then its dropout masks are not the reference's, and it keeps more for the backward pass."""
        return self.name.startswith("torch")


Candidates = dict[str, list[Candidate]]  # by the name of the operation in Kernels


def _triton_variants(work: Workload, seq_len: int) -> Candidates:
    # Imported late: on a CPU, Triton's interpreter must be switched on first.
    from bertforge.kernels.attention.tiles import alternatives
    from bertforge.kernels.attention.triton_op import attend
    from bertforge.kernels.gelu.triton_op import expand
    from bertforge.kernels.layer_norm.triton_op import project_add_norm

    forwards, backwards = alternatives(work.hidden // work.heads, work.dtype.itemsize, seq_len)
    # Each kernel is compiled once, whatever it is paired with.
    tile_sets = [backward._replace(forward=forward) for forward, backward in itertools.product(forwards, backwards)]
    return {
        "attend": [Candidate(f"triton {tiles}", partial(attend, tiles=tiles)) for tiles in tile_sets[1:]],
        "project_add_norm": [
            Candidate(f"triton {count} a thread", partial(project_add_norm, per_thread=count)) for count in (16, 4)
        ],
        "expand": [Candidate(f"triton {rows} rows", partial(expand, rows=rows)) for rows in (8, 2)],
        "cross_entropy": [],
    }


def candidates_for(kernels: Kernels, work: Workload, seq_len: int, device: torch.device) -> Candidates:
    """With PyTorch's set, as for kernels=torch, there is nothing else to choose."""
    operations = ("attend", "project_add_norm", "expand", "cross_entropy")
    candidates = {name: [Candidate(kernels.name, getattr(kernels, name))] for name in operations}
    if kernels.name == "triton":
        for name, variants in _triton_variants(work, seq_len).items():
            candidates[name] += [Candidate("torch", getattr(TORCH, name)), *variants]
        if device.type == "cuda" and work.dtype.itemsize == 2:
            flash = partial(torch_op.attend, attention=torch_op.flash_attention)
            candidates["attend"].insert(2, Candidate("torch flash", flash))
    return candidates
