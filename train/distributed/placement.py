"""This process's place among the ranks, as its launcher describes it. Imports no torch, so it can be asked early."""

import os
import re
from dataclasses import dataclass

from bertforge.files.errors import UserError

RENDEZVOUS_VARIABLE = "BERTFORGE_RENDEZVOUS"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    rendezvous: str | None = None


def first_host(nodelist: str) -> str:
    """Of a Slurm host list: gpu[07-09,12],big3 -> gpu07."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _from_slurm() -> Placement:
    env = os.environ
    host = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
    # Below the ports that Linux hands out, and apart from those of other jobs on the same node.
    port = env.get("MASTER_PORT") or 20000 + (int(env["SLURM_JOB_ID"]) * 31 + int(env.get("SLURM_STEP_ID", 0))) % 10000
    size = int(env["SLURM_STEP_NUM_TASKS"])
    local_size = -(-size // int(env.get("SLURM_STEP_NUM_NODES", 1)))
    return Placement(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), local_size, f"tcp://{host}:{port}")


def launched_placement() -> Placement | None:
    """None unless torchrun, srun or `nproc` started this process as one of the ranks."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size = int(env["WORLD_SIZE"])
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        rendezvous = env.get(RENDEZVOUS_VARIABLE, "env://") if size > 1 else None
        if rendezvous == "env://" and not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")):
            raise UserError(f"WORLD_SIZE={size} is set, but not MASTER_ADDR and MASTER_PORT. Set them, or unset it.")
        return Placement(int(env["RANK"]), size, *local, rendezvous)
    # A batch script has SLURM_NTASKS too, but only srun's tasks have this.
    return _from_slurm() if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else None
