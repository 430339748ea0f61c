"""Attention and LayerNorm, forward and backward with dropout, beside their peers; and a sweep of attention's tiles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.rows import Rows
from benchmarks.timing import Scale, attempt
from bertforge.kernels import attention_torch, attention_triton, layer_norm_triton
from bertforge.kernels.attention_tiles import Tiles, TileSet, choose_tiles
from bertforge.kernels.sequences import Sequences

DROPOUT = 0.1
_BY_QUERY = [Tiles(64, 32, 4, 3), Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 3), Tiles(128, 32, 8, 3), Tiles(128, 64, 8, 3)]
_BY_KEY = [Tiles(keys, queries, warps, stages) for queries, keys, warps, stages in _BY_QUERY]
_CANDIDATES = {"forward": [*_BY_QUERY, Tiles(128, 64, 4, 3)], "backward_queries": _BY_QUERY, "backward_keys": _BY_KEY}


def _random(scale: Scale, *shape: int) -> Tensor:
    return torch.randn(shape, device=scale.device, dtype=scale.dtype, requires_grad=True)


def _both_ways(function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], object]:
    d_out = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, d_out)


def _attention_inputs(scale: Scale, seq_len: int) -> tuple[Tensor, Sequences]:
    lengths, heads = Rows.random(scale.tokens // seq_len, seq_len, 100).lengths, scale.config.heads
    return _random(scale, int(lengths.sum()), 3, heads, scale.config.hidden // heads), Sequences(lengths, scale.device)


def _attention_rivals(qkv: Tensor, sequences: Sequences) -> dict[str, Callable[[], Callable[[], object]]]:
    ragged = (sequences.offsets, sequences.offsets, sequences.longest, sequences.longest)
    # The peers get Q, K and V apart, and so are not charged for joining the three gradients.
    parts = [part.detach().contiguous().requires_grad_() for part in qkv.unbind(1)]

    def flash(*qkv: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(*qkv, *ragged, DROPOUT, False, False)[0]

    def cudnn(*qkv: Tensor) -> Tensor:
        return torch.ops.aten._cudnn_attention_forward(*qkv, None, *ragged, True, DROPOUT, False, False)[0]

    return {
        "bertforge": lambda: _both_ways(lambda x: attention_triton.attention(x, sequences, DROPOUT), qkv),
        "flash": lambda: _both_ways(flash, *parts),
        "cudnn": lambda: _both_ways(cudnn, *parts),
        "bertforge kernels=torch": lambda: _both_ways(lambda x: attention_torch.attention(x, sequences, DROPOUT), qkv),
    }


def _plain_layer_norm(x: Tensor, residual: Tensor, scale: Tensor, shift: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(F.dropout(x + bias, DROPOUT) + residual, x.shape[1:], scale, shift, 1e-12)


def _fused_layer_norm(x: Tensor, residual: Tensor, scale: Tensor, shift: Tensor, bias: Tensor) -> Tensor:
    return layer_norm_triton.layer_norm(x, scale, shift, 1e-12, bias, DROPOUT, residual)


def compile_peer(function: Any, scale: Scale) -> Any:
    return torch.compile(function, dynamic=False, backend="inductor" if scale.device.type == "cuda" else "aot_eager")


def kernels(scale: Scale) -> dict[str, Any]:
    results = {}
    for seq_len in scale.lengths:
        rivals = _attention_rivals(*_attention_inputs(scale, seq_len))
        results[f"attention at {seq_len}"] = {name: attempt(build, scale) for name, build in rivals.items()}
    hidden = scale.config.hidden
    inputs = [_random(scale, scale.tokens, hidden) for _ in range(2)] + [_random(scale, hidden) for _ in range(3)]
    norms = {
        "bertforge": _fused_layer_norm,
        "eager": _plain_layer_norm,
        "compiled": compile_peer(_plain_layer_norm, scale),
    }
    results["LayerNorm"] = {name: attempt(partial(_both_ways, norm, *inputs), scale) for name, norm in norms.items()}
    return results


def tile_sweep(scale: Scale) -> dict[str, Any]:
    """The time of the whole operation as one kernel's tiles change. The shipped tiles come first."""
    results: dict[str, Any] = {}
    for seq_len in scale.lengths:
        qkv, sequences = _attention_inputs(scale, seq_len)
        shipped = choose_tiles(qkv.shape[-1], qkv.element_size())
        for kernel in TileSet._fields:
            timings = results[f"{kernel} at {seq_len}"] = {}
            candidates = _CANDIDATES[kernel][: None if scale.device.type == "cuda" else 1]
            for tiles in dict.fromkeys([getattr(shipped, kernel), *candidates]):
                tile_set = shipped._replace(**{kernel: tiles})
                attention = partial(attention_triton.attention, sequences=sequences, dropout=DROPOUT, tiles=tile_set)
                timings[str(tiles)] = attempt(partial(_both_ways, attention, qkv), scale)
    return results
