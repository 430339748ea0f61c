"""A copy of every rank's weights and moments in rank 0's host memory, for a thread to write while training goes on."""

import torch
import torch.distributed as dist

from bertforge.model.tensor_files import InParts
from bertforge.train.distributed.engine import MOMENTS, WEIGHTS, Engine
from bertforge.train.distributed.ranks import Ranks


class Snapshot:
    """Its memory is used again by the next `take`, which must therefore wait until the last one is written."""

    def __init__(self, engine: Engine, ranks: Ranks, kinds: tuple[str, ...] = (WEIGHTS, *MOMENTS)) -> None:
        self._engine, self._ranks, self._kinds = engine, ranks, kinds
        on_gpu = ranks.device.type == "cuda"
        self._copied = torch.cuda.Event() if on_gpu else None
        # [ranks, elements] for each partition. Pinned, so that the copies are queued like any kernel.
        self._host = {
            kind: [torch.empty(ranks.size, len(flat), pin_memory=on_gpu) for flat in engine.partitions(kind)]
            for kind in kinds
            if ranks.is_rank_zero
        }

    def take(self) -> None:
        """Every rank must call it. On a GPU it only queues the copies, ahead of the next update."""
        for kind in self._kinds:
            for number, flat in enumerate(self._engine.partitions(kind)):
                of_all_ranks = flat
                if self._ranks.size > 1:
                    # Not `gather`, for which NCCL would give rank 0 new buffers for every other rank.
                    of_all_ranks = flat.new_empty(self._ranks.size * len(flat))
                    dist.all_gather_into_tensor(of_all_ranks, flat)
                if self._ranks.is_rank_zero:
                    self._host[kind][number].view(-1).copy_(of_all_ranks, non_blocking=True)
        if self._copied:
            self._copied.record()

    def tensors(self, kind: str) -> dict[str, InParts]:
        """The trained tensors' fp32 WEIGHTS or one of their MOMENTS. On rank 0, from any thread."""
        if self._copied:
            self._copied.synchronize()
        return {
            tensor.name: InParts(
                tensor.shape, [self._host[kind][part.partition][part.rank, part.in_flat] for part in slices]
            )
            for tensor, slices in zip(self._engine.tensors, self._engine.layout.by_tensor, strict=True)
        }
