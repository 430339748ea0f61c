"""Counts what a training step asks of the device, through the real engine in bf16 at ZeRO stage 1. Prints JSON.

The model has BERT-Large's 24 layers and proportions at an eighth of its width, so counts of operations are Large's own,
and bytes a parameter are within a few per cent. Caches are ignored.

usage: python -m benchmarks.pretend_cuda benchmarks.engine_counts
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

from benchmarks.pretend_cuda import tensors as device
from bertforge.kernels.triton_set import TRITON
from bertforge.model.config import ModelConfig
from bertforge.model.hf_names import count_parameters
from bertforge.model.pretraining import PretrainingModel
from bertforge.train.data.order import RankBatch
from bertforge.train.distributed import engine as engine_module
from bertforge.train.distributed.engine import Engine
from bertforge.train.distributed.placement import Placement
from bertforge.train.distributed.ranks import Ranks, join_ranks
from bertforge.train.objectives.masked_lm import MaskedLmLoss
from bertforge.train.settings import OptimizerSettings
from bertforge.train.trainer import train_step

CONFIG = ModelConfig(30522 // 8, layers=24, hidden=128, heads=2, intermediate=512, max_positions=64)
PARAMETERS, MICRO_STEPS = count_parameters(CONFIG), 2
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm")
_ONLY_WRITE_THEIR_FIRST = ("zero_", "fill_", "copy_", "_foreach_zero_")


@dataclass
class Counts:
    gradients: set[int]  # the addresses of the storages that hold gradients or their sums
    launches: int = 0
    moved: int = 0
    accumulated: int = 0
    products: list[str] = field(default_factory=list)  # the type of each
    waits: list[str] = field(default_factory=list)

    def count(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> None:
        name = operation.overloadpacket.__name__
        if operation.is_view or operation.namespace == "c10d" or "empty" in name or name == "_unsafe_view":
            return
        self.launches += 1
        in_place = [arg for arg, kind in zip(args, operation._schema.arguments, strict=False) if kind.is_write]
        read = tree_leaves(args[name in _ONLY_WRITE_THEIR_FIRST or name.startswith("new_") :])
        touched = [one for one in read + tree_leaves(in_place or result) if torch.is_tensor(one)]
        of_gradients = [one for one in touched if one.untyped_storage().data_ptr() in self.gradients]
        self.moved += sum(one.nbytes for one in touched)
        if name in _PRODUCTS:  # which would read its factors anyway
            self.products.append(str(args[1].dtype))
            self.accumulated += sum(one.nbytes for one in of_gradients)
        elif of_gradients:
            self.accumulated += sum(one.nbytes for one in touched)


_LAUNCH = InterpretedFunction.run
_LOAD, _STORE = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store


@contextmanager
def counting(counts: Counts) -> Iterator[None]:
    """LAMB's kernels run, and are charged for each load and store. The model's only count as launches."""

    def counted_launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
        counts.launches += 1
        if "lamb" in kernel.fn.__module__:
            _LAUNCH(kernel, *args, **kwargs)

    def charged(access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
        def charge(builder: Any, pointers: Any, *rest: Any, **options: Any) -> Any:
            elements = np.broadcast_to(rest[mask_at].data, pointers.data.shape).sum()
            counts.moved += int(elements) * pointers.get_element_ty().primitive_bitwidth // 8
            return access(builder, pointers, *rest, **options)

        return charge

    with (
        patch.object(InterpretedFunction, "run", counted_launch),
        patch.object(InterpreterBuilder, "create_masked_load", charged(_LOAD, 0)),
        patch.object(InterpreterBuilder, "create_masked_store", charged(_STORE, 1)),
        patch.multiple(device, listener=counts.count, waits=counts.waits),
    ):
        yield


def _engine(optimizer: str, ranks: Ranks, is_ours: bool, fp8: bool) -> Engine:
    model, settings = PretrainingModel(CONFIG, TRITON), OptimizerSettings(name=optimizer, lr=1e-3)
    with patch.object(engine_module, "owns_the_step", lambda *_: is_ours):
        return Engine(model, ranks, settings, 1, torch.bfloat16, clip_norm=1.0, first_fp8_layer=0 if fp8 else None)


def count_step(optimizer: str, ranks: Ranks, is_ours: bool = True, fp8: bool = False) -> dict[str, Any]:
    engine, loss = _engine(optimizer, ranks, is_ours, fp8), MaskedLmLoss(16, 0.15)
    batch = RankBatch(
        [loss.largest_micro_batch(2, 32)] * MICRO_STEPS, [6 * MICRO_STEPS, 2 * MICRO_STEPS], np.full(4, 16)
    )
    held = list(engine._zero.optimizer.fp32_groups_gradients_flat)  # so that no address is used again
    gradients = {one.untyped_storage().data_ptr() for one in held}

    def note_gradient(parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            held.append(parameter.grad)
            gradients.add(parameter.grad.untyped_storage().data_ptr())

    for parameter in engine.model.parameters():
        parameter.register_post_accumulate_grad_hook(note_gradient)
    if engine.fp8:  # as after a first step
        engine.fp8.scales.peaks[:] = 1
    with counting(Counts(gradients)), engine.passes():  # a run's preflight
        engine.accumulate(
            loss.loss_sums(engine.model, TRITON, batch.micro_batches[0], ranks.device)[0].sum(), is_last=False
        )

    micro_steps, update, apply = Counts(gradients), Counts(gradients), engine.update

    def counted_update(*arguments: Any) -> Any:
        with counting(update):
            return apply(*arguments)

    with counting(micro_steps), patch.object(engine, "update", counted_update):
        result = train_step(engine, loss, batch, 1e-3, ranks)
    assert result.grad_norm is not None, "the update was skipped, and so counted as next to nothing"
    return {
        "micro_step_waits": micro_steps.waits,
        "micro_step_launches": micro_steps.launches // MICRO_STEPS,
        "accumulation_bytes": round(micro_steps.accumulated / MICRO_STEPS / PARAMETERS, 1),
        "update_waits": update.waits,
        "update_launches": update.launches,
        "update_bytes": round(update.moved / PARAMETERS, 1),
        "update_products": len(update.products),
        "product_types": sorted(set(update.products)),
    }


if __name__ == "__main__":
    with join_ranks(Placement(), "cuda") as one_rank:
        counts = {name: count_step(name, one_rank) for name in ("lamb", "adamw", "muon")}
        counts["lamb, in FP8"] = count_step("lamb", one_rank, fp8=True)
        print(json.dumps(counts | {"adamw, DeepSpeed's step": count_step("adamw", one_rank, is_ours=False)}))
