"""Where each Hugging Face tensor lies in ZeRO's flat partitions, for optimizers that work tensor by tensor."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TensorSlice:
    """The part of a Hugging Face tensor that one rank holds."""

    index: int  # of the tensor, in the list that was located
    rank: int
    partition: int  # which of that rank's; there is one for each parameter group
    in_flat: slice
    in_tensor: slice

    @property
    def size(self) -> int:
        return self.in_flat.stop - self.in_flat.start


@dataclass(frozen=True)
class Layout:
    partitions: list[Tensor]  # this rank's fp32 weights, which are also the keys of their optimizer state
    own: list[TensorSlice]
    by_tensor: list[list[TensorSlice]]  # of all ranks, in the order of the tensor's elements
