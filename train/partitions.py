"""Where each published tensor lies in ZeRO's flat fp32 partitions. The only code that reaches into DeepSpeed."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bertforge.model.published import PublishedTensor


@dataclass(frozen=True)
class Piece:
    """The part of a published tensor that this rank holds."""

    index: int  # of the tensor, in the list that was located
    flat: Tensor  # the partition, which is also the key of its optimizer state
    in_flat: slice
    in_tensor: slice


def flat_partitions(engine: Any) -> list[Tensor]:
    if engine.zero_optimization_stage() == 3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [flat for group in engine.basic_optimizer.param_groups for flat in group["params"]]


def _local_fragment(engine: Any, parameter: Any) -> tuple[Tensor, int] | None:
    """A view of this rank's elements of the parameter, and the index of the first of them."""
    if engine.zero_optimization_stage() == 3:
        from deepspeed.utils import safe_get_local_fp32_param

        view = safe_get_local_fp32_param(parameter)
        return view, engine.global_rank * view.numel()
    mapping = parameter._hp_mapping
    return None if mapping is None else (mapping.get_hp_fragment(), mapping.lp_fragment_address.start)


def locate_pieces(engine: Any, tensors: list[PublishedTensor]) -> list[Piece]:
    flats = flat_partitions(engine)
    pieces = []
    for index, tensor in enumerate(tensors):
        if not (fragment := _local_fragment(engine, engine.module.get_parameter(tensor.parameter))):
            continue
        view, first = fragment
        start, stop = max(first, tensor.start), min(first + view.numel(), tensor.stop)
        if start < stop:
            # By address, not by storage: in fp32, stage 3's partitions are views of one buffer.
            (flat,) = (flat for flat in flats if 0 <= view.data_ptr() - flat.data_ptr() < flat.nbytes)
            shift = (view.data_ptr() - flat.data_ptr()) // flat.element_size() - first
            in_tensor = slice(start - tensor.start, stop - tensor.start)
            pieces.append(Piece(index, flat, slice(start + shift, stop + shift), in_tensor))
    return pieces
