"""The group of ranks that train together."""

import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bertforge.files.errors import LostRankError
from bertforge.kernels.selection.devices import claim_device
from bertforge.train.distributed import signals
from bertforge.train.distributed.placement import Placement

log = logging.getLogger(__name__)

_TIMEOUT = timedelta(minutes=30)  # for start-up; in training the watchdog acts sooner
_LOST_PEER = re.compile(r"by peer|Broken pipe|Timed out waiting")


def is_lost_rank(error: Exception) -> bool:
    """Whether a collective raised it, because another rank or the network has gone."""
    names_a_peer = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
    return names_a_peer or isinstance(error, dist.DistError)


@dataclass
class Ranks:
    rank: int
    size: int
    local_size: int
    device: torch.device
    store: Any = None  # where the ranks met
    progress: int = 0  # counted alike on every rank, so that the watchdog can see which one lags
    host: str = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    timeout: timedelta = _TIMEOUT  # of a collective

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def note_progress(self) -> None:
        self.progress += 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, in place."""
        self.note_progress()
        dist.all_reduce(tensor)
        return tensor

    def any(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether some rank has raised it."""
        return self.all_reduce(torch.tensor(flags, dtype=torch.int32, device=self.device)).bool().tolist()

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        box = [value]
        dist.broadcast_object_list(box, device=self.device)
        return box[0]

    def all_gather(self, value: Any) -> list[Any]:
        """Each rank's value, on every rank."""
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def first_problem(self, problem: str | None) -> str | None:
        """The lowest rank's problem, on every rank, or None if no rank has one."""
        problems = self.all_gather(problem)
        return next((f"rank {rank}: {one}" if rank else one for rank, one in enumerate(problems) if one), None)

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1, device=self.device)).item()

    def stop_if_asked(self) -> None:
        """For start-up, when there is nothing to save. USR1 waits for a step, so that a requeued job gets somewhere."""
        terminated, interrupted = self.any([signal.SIGTERM in signals.received, signals.was_interrupted()])
        if terminated or interrupted:
            log.info("stopped during start-up, as asked. The same command starts again.")
            raise signals.Stopped(interrupted)


@contextmanager
def join_ranks(placement: Placement, device_type: str) -> Iterator[Ranks]:
    device = claim_device(device_type, placement.local_rank)
    # DeepSpeed reads its place from these.
    os.environ.update(RANK=str(placement.rank), WORLD_SIZE=str(placement.size), LOCAL_RANK=str(placement.local_rank))
    options: dict[str, Any] = {"rank": placement.rank, "world_size": placement.size, "timeout": _TIMEOUT}
    if device.type == "cuda":
        options["device_id"] = device
    backend = "nccl" if device.type == "cuda" else "gloo"
    if placement.size == 1 and os.path.exists("/sys/class/net/lo"):  # a lone rank must start without a network
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    try:
        store: Any = dist.HashStore()
        if placement.rendezvous:
            store = next(dist.rendezvous(placement.rendezvous, placement.rank, placement.size, timeout=_TIMEOUT))[0]
        dist.init_process_group(backend, store=dist.PrefixStore("group", store), **options)
        yield Ranks(placement.rank, placement.size, placement.local_size, device, store)
    except signals.Stopped:
        dist.destroy_process_group()
        raise
    except RuntimeError as error:
        if not is_lost_rank(error):
            raise
        raise LostRankError(
            f"rank {placement.rank} cannot reach the other ranks ({' '.join(str(error).split())[:400]}). "
            "If none of them reported an error, check the network. The same command resumes the run."
        ) from None
    dist.destroy_process_group()
