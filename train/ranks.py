"""The group of ranks that train together."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bertforge.files.errors import LostRankError
from bertforge.kernels.devices import claim_device
from bertforge.train.placement import Placement

_TIMEOUT = timedelta(minutes=30)  # the others wait this long while rank 0 writes a checkpoint
_LOST_PEER = re.compile(r"by peer|Broken pipe|Timed out waiting")


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    local_size: int
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place."""
        dist.all_reduce(tensor)
        return tensor

    def from_first(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        box = [value]
        dist.broadcast_object_list(box, device=self.device)
        return box[0]

    def first_problem(self, problem: str | None) -> str | None:
        """The lowest rank's problem, on every rank, or None if no rank has one."""
        problems: list[str | None] = [None] * self.size
        dist.all_gather_object(problems, problem)
        return next((f"rank {rank}: {one}" if rank else one for rank, one in enumerate(problems) if one), None)

    def wait_for_all(self) -> None:
        self.sum(torch.zeros(1, device=self.device)).item()


@contextmanager
def join_ranks(placement: Placement, device_type: str) -> Iterator[Ranks]:
    device = claim_device(device_type, placement.local_rank)
    # DeepSpeed reads its place from these.
    os.environ.update(RANK=str(placement.rank), WORLD_SIZE=str(placement.size), LOCAL_RANK=str(placement.local_rank))
    options: dict[str, Any] = (
        {"init_method": placement.rendezvous} if placement.rendezvous else {"store": dist.HashStore()}
    )
    if device.type == "cuda":
        options["device_id"] = device
    elif placement.size == 1 and os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, rank=placement.rank, world_size=placement.size, timeout=_TIMEOUT, **options)
        yield Ranks(placement.rank, placement.size, placement.local_size, device)
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or _LOST_PEER.search(str(error))):
            raise
        raise LostRankError(
            f"rank {placement.rank} cannot reach the other ranks ({' '.join(str(error).split())[:400]}). "
            "If none of them reported an error, check the network. The same command resumes the run."
        ) from None
    dist.destroy_process_group()
