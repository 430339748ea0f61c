"""Attention's tile sizes: one set for the H100 and H200, and one that fits every other card.

They are chosen from the compiler's reports (`make kernel-report`) and have not been timed; `make gpu-check` times them
beside other candidates.
"""

from functools import cache
from typing import NamedTuple

import triton


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class TileSet(NamedTuple):
    forward: Tiles
    backward_queries: Tiles
    backward_keys: Tiles


_HOPPER = TileSet(Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3))
_SAFE = TileSet(Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 3), Tiles(32, 64, 4, 3))
_WIDE_HEADS = TileSet(Tiles(128, 32, 8, 2), Tiles(64, 32, 4, 2), Tiles(16, 64, 4, 2))
_FP32 = TileSet(Tiles(64, 32, 8, 1), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1))  # no tensor cores: they would round


@cache
def choose_tiles(head_dim: int, element_bytes: int) -> TileSet:
    """Cached, as a process has one GPU."""
    if element_bytes == 4:
        return _FP32
    if head_dim > 64:
        return _WIDE_HEADS
    if triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch == 90:
        return _HOPPER
    return _SAFE
