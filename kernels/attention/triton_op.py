"""Fused attention over ragged sequences, by the FlashAttention-2 algorithm: no score matrix reaches memory.

With a window, a program visits only the tiles that it touches. Rotary positions take one pass before the forward
kernel, and the backward kernels turn dQ and dK back before they store them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bertforge.kernels.attention.tiles import Tiles, TileSet, choose_tiles
from bertforge.kernels.attention.torch_op import only
from bertforge.kernels.attention.triton_backward import (
    attention_backward_keys,
    attention_backward_queries,
    attention_backward_whole,
)
from bertforge.kernels.attention.triton_forward import attention_forward
from bertforge.kernels.dropout.torch_op import DropoutRng
from bertforge.kernels.fp8.handover import GradientSlot, copy_for_reader, gradient_stand_in, take_slot, with_copy
from bertforge.kernels.fp8.operands import Fp8Copy
from bertforge.kernels.fp8.triton_op import target
from bertforge.kernels.linear import linear, residual_linear
from bertforge.kernels.rotary.triton_op import turn_into
from bertforge.kernels.sequences import Sequences


@dataclass(frozen=True)
class _Call:
    """What the kernels of both passes are given, besides tensors."""

    sequences: Sequences
    rng: DropoutRng
    window: int | None
    # Models with a window or rotary positions mix very long rows with short ones. If each row had the programs of the
    # longest, most would be empty, so these are launched from a list of the tiles.
    lists_tiles: bool


def _tile_width(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length())


def _launch(kernel: Any, tiles: Tiles, rows: int, *tensors: Any, call: _Call, masks: Tensor | None) -> None:
    """A program for each head and each `rows` rows of each sequence. The first tensor is qkv."""
    tokens, _, heads, dim = tensors[0].shape
    sequences, rng = call.sequences, call.rng
    if call.lists_tiles:
        offsets, per_sequence = sequences.tiles(rows), None
        programs = len(offsets) * heads
    else:
        offsets, per_sequence = sequences.offsets, -(-sequences.longest // rows)
        programs = len(sequences) * per_sequence * heads
    window = {} if kernel is attention_backward_whole else {"WINDOW": call.window}
    if tokens:
        kernel[(programs,)](
            *tensors, offsets, masks, 0 if masks is None else masks.shape[3],
            tokens, per_sequence, rng.seed, rng.threshold, rng.scale,
            HIDDEN=heads * dim, DIM=dim, WIDTH=_tile_width(dim), SCALE=dim**-0.5,
            DROPOUT=rng.threshold > 0, QUERIES=tiles.queries, KEYS=tiles.keys, **window,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip


class _Attention(torch.autograd.Function):
    """qkv already holds the bias or the rotation. The backward pass here does their part too."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, added_bias: Tensor | None, rotation: Tensor | None, call: _Call, tiles: TileSet,
        copy: Fp8Copy | None, slot: GradientSlot | None,
    ) -> Tensor:  # fmt: skip
        tokens, _, heads, dim = qkv.shape
        out = qkv.new_empty(tokens, heads, dim)
        log_sums = qkv.new_empty(heads, tokens, dtype=torch.float32)
        masks = None
        if tiles.stores_masks and call.rng.threshold and not call.lists_tiles:
            # Whole tiles of the forward pass, so that no access needs a bound.
            assert all(one.keys == 64 and one.queries <= tiles.forward.queries for one in tiles[:3])
            mask_tiles = -(-call.sequences.longest // tiles.forward.queries) * tiles.forward.queries // 64
            masks = qkv.new_empty(len(call.sequences), heads, 4 * mask_tiles, mask_tiles, 32, dtype=torch.int32)
        ctx.call, ctx.tiles, ctx.slot = call, tiles, slot
        outputs = (out, target(copy), log_sums)
        _launch(attention_forward, tiles.forward, tiles.forward.queries, qkv, *outputs, call=call, masks=masks)
        ctx.save_for_backward(qkv, out, log_sums, masks, rotation)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, out, log_sums, masks, rotation = ctx.saved_tensors
        by_query, by_key, whole = ctx.tiles.backward_queries, ctx.tiles.backward_keys, ctx.tiles.backward_whole
        shared = {"call": ctx.call, "masks": masks}
        sequences, (heads, dim) = ctx.call.sequences, qkv.shape[2:]
        is_whole = whole is not None and sequences.longest <= whole.keys and not ctx.call.lists_tiles
        turns_in_tile = dim == _tile_width(dim)  # or a tile's halves are not the head's
        turns_after = rotation is not None and not turns_in_tile
        copy = ctx.slot.to_fill((len(qkv), 3 * heads * dim)) if ctx.slot and not turns_after else None
        d_qkv = gradient_stand_in(qkv) if copy else torch.empty_like(qkv)
        gradients = (d_out.contiguous(), None if copy else d_qkv, target(copy))
        # A row for each tile's column sums. Zeros, as a program past its sequence's end writes none.
        tiles = len(sequences) * (1 if is_whole else -(-sequences.longest // min(by_query.queries, by_key.keys)))
        sums = qkv.new_zeros(tiles, 3 * heads * dim, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        if is_whole:
            _launch(attention_backward_whole, whole, whole.keys, qkv, out, *gradients, log_sums, sums, **shared)
        else:
            rest = (*gradients, log_sums, torch.empty_like(log_sums), sums, rotation if turns_in_tile else None)
            _launch(attention_backward_queries, by_query, by_query.queries, qkv, out, *rest, **shared)
            _launch(attention_backward_keys, by_key, by_key.keys, qkv, *rest, **shared)
        if turns_after:
            turn_into(d_qkv, d_qkv, rotation, back=True)
        return d_qkv, None if sums is None else sums.sum(0).to(qkv.dtype), *[None] * 5


def attention(
    qkv: Tensor,
    sequences: Sequences,
    dropout: float = 0.0,
    added_bias: Tensor | None = None,
    tiles: TileSet | None = None,
    window: int | None = None,
    copy: Fp8Copy | None = None,
    slot: GradientSlot | None = None,
) -> Tensor:
    """Self-attention within each sequence: [tokens, 3, heads, head_dim] -> [tokens, heads, head_dim].

    With a window, token i sees token j only if |i - j| <= window.
    `added_bias` is a bias that is already in qkv. It gets its gradient here, which saves a pass over qkv's.
    `copy` is filled with the output in FP8, and `slot` with qkv's gradient.
    """
    tiles = tiles or choose_tiles(qkv.shape[-1], qkv.element_size(), is_local=window is not None)
    call = _Call(sequences, DropoutRng.new(dropout), window, lists_tiles=window is not None)
    return _Attention.apply(qkv.contiguous(), added_bias, None, call, tiles, copy, slot)


def attend(
    x: Tensor, weight: Tensor, bias: Tensor, sequences: Sequences, heads: int, dropout: float,
    tiles: TileSet | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    qkv, residual = residual_linear(x, weight, bias)
    copy, slot = copy_for_reader(weight, x.shape), take_slot(qkv)
    attended = attention(qkv.unflatten(1, (3, heads, -1)), sequences, dropout, bias, tiles, copy=copy, slot=slot)
    return with_copy(attended.flatten(1), copy), residual


def rotary_attend(
    x: Tensor, weight: Tensor, sequences: Sequences, heads: int, dropout: float, rotation: Tensor, window: int | None,
    kept: Tensor | None = None, tiles: TileSet | None = None,
) -> Tensor:  # fmt: skip
    """QKV product, rotary positions and attention: [tokens, hidden] and [3 x hidden, hidden] -> [tokens, hidden].

    With `kept`, it gives only the tokens at those indexes.
    """
    projected = linear(x, weight)
    copy, slot = copy_for_reader(weight, x.shape), take_slot(projected)
    qkv, rotation = projected.unflatten(1, (3, heads, -1)), rotation.contiguous()
    turn_into(qkv, qkv, rotation)  # in place, as nothing else has seen this product
    tiles = tiles or choose_tiles(qkv.shape[-1], qkv.element_size(), is_local=window is not None)
    call = _Call(sequences, DropoutRng.new(dropout), window, lists_tiles=True)
    return only(with_copy(_Attention.apply(qkv, None, rotation, call, tiles, copy, slot).flatten(1), copy), kept)
