"""Writing fp32 safetensors files, byte for byte as the library does.

The library wants whole tensors and gives no checksum, so a save would copy its gigabytes once and read them again.
"""

import json
import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class InParts:
    """A tensor as flat fp32 runs of its elements, in order."""

    shape: tuple[int, ...]
    parts: list[Tensor]


def whole(tensor: Tensor | InParts) -> Tensor:
    return torch.cat(tensor.parts).view(tensor.shape) if isinstance(tensor, InParts) else tensor


def _header(tensors: Mapping[str, InParts]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        size = 4 * math.prod(tensor.shape)
        assert size == sum(part.nbytes for part in tensor.parts), f"the parts of {name} do not make it up"
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_tensors(path: Path, tensors: Mapping[str, Tensor | InParts]) -> int:
    """Returns the file's CRC-32."""
    ordered = {
        name: one if isinstance(one, InParts) else InParts(tuple(one.shape), [one.detach().float().cpu().reshape(-1)])
        for name, one in sorted(tensors.items())
    }
    blocks = [memoryview(_header(ordered)), *(part.numpy().data for one in ordered.values() for part in one.parts)]
    checksum = 0
    with path.open("wb") as file:
        for block in blocks:
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        # Out of the page cache, where every save would take new gigabytes and push the shards out.
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return checksum
