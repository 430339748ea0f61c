"""Fused attention over ragged sequences, by the FlashAttention-2 algorithm: no score matrix reaches memory.

The backward pass is two kernels, one for dQ and one for dK and dV. Each recomputes the scores, which costs two more
matrix products than a single kernel would, but needs no atomics: every address has one writer, and results repeat.
Where one program can hold all the keys of a sequence, a single kernel needs none either.

`tl.assume` says that a loop runs at least once, in the loops whose tensor-core instructions ptxas would otherwise
serialize. In the plain forward loop it would cause a spill on the A100.
"""

from __future__ import annotations

from typing import Any, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from bertforge.kernels.attention.tiles import Tiles, TileSet, choose_tiles
from bertforge.kernels.dropout.torch_op import DropoutRng
from bertforge.kernels.dropout.triton_op import keep_scores, load_keep, store_keep
from bertforge.kernels.linear import ResidualLinear
from bertforge.kernels.sequences import Sequences

_LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2, as the hardware's exponential is
_VARYING = ["tokens", "tiles", "mask_tiles", "seed", "threshold"]


@triton.jit
def _locate(
    Offsets: tl.tensor, tiles: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's (head, sequence's first token, sequence's length, first row in the sequence).

    The head changes fastest, so that programs which run together read neighbouring bytes.
    """
    tile = tl.program_id(0) // HEADS
    first = tl.load(Offsets + tile // tiles)
    return tl.program_id(0) % HEADS, first, tl.load(Offsets + tile // tiles + 1) - first, tile % tiles * TILE


@triton.jit
def _tile(
    rows: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask of one head's [rows, WIDTH] tile."""
    columns = tl.arange(0, WIDTH)[None, :]
    mask = rows[:, None] < length
    if DIM < WIDTH:
        mask &= columns < DIM
    return rows[:, None] * STRIDE + columns, mask


@triton.jit
def _stored_mask(
    Masks: tl.tensor, mask_tiles: tl.tensor, tiles: tl.tensor, first_query: tl.tensor, first_key: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """(first word, stride) of a tile in Masks, which is [sequences, heads, 4 * mask_tiles, mask_tiles, 32]."""
    square = (tl.program_id(0) // HEADS // tiles * HEADS + tl.program_id(0) % HEADS).to(tl.int64)
    stride = mask_tiles * 32
    return Masks + square * (4 * mask_tiles * stride) + (first_query // 16 * stride + first_key // 64 * 32), stride


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, sum: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, sum, input_precision="ieee")  # or fp32 would be rounded to TF32


@triton.jit
def _store_column_sums(
    Sums: tl.tensor, tile: tl.tensor, inside: tl.tensor, HIDDEN: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Into this head's columns of this tile's own row of Sums."""
    columns, heads = tl.arange(0, tile.shape[1]), HIDDEN // DIM
    Sums += (tl.program_id(0) // heads).to(tl.int64) * (3 * HIDDEN) + tl.program_id(0) % heads * DIM
    tl.store(Sums + columns, tl.sum(tl.where(inside, tile, 0.0), 0), columns < DIM)


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    QKV: tl.tensor, Out: tl.tensor, LogSums: tl.tensor, Offsets: tl.tensor, Masks: tl.tensor, mask_tiles: tl.tensor,
    tokens: tl.tensor, tiles: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    head, first, length, first_query = _locate(Offsets, tiles, HIDDEN // DIM, QUERIES)
    if first_query >= length:
        return
    queries = first_query + tl.arange(0, QUERIES)
    QKV += first.to(tl.int64) * (3 * HIDDEN) + head * DIM
    at, inside = _tile(queries, length, 3 * HIDDEN, DIM, WIDTH)
    q = tl.load(QKV + at, inside, 0.0)

    peak = tl.full([QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    out = tl.zeros([QUERIES, WIDTH], tl.float32)
    if Masks is not None:
        tl.assume(length > 0)
    for first_key in range(0, length, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        key_at, key_inside = _tile(keys, length, 3 * HIDDEN, DIM, WIDTH)
        k = tl.load(QKV + HIDDEN + key_at, key_inside, 0.0)
        v = tl.load(QKV + 2 * HIDDEN + key_at, key_inside, 0.0)
        scores = tl.where(keys[None, :] < length, _dot(q, tl.trans(k)), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * _LOG2_E))
        weights = tl.exp2(scores * (SCALE * _LOG2_E) - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak
        if DROPOUT:
            keep = keep_scores(seed, threshold, head, first, first_query, first_key, QUERIES, KEYS, BY_KEY=False)
            weights = tl.where(keep, weights, 0.0)
            if Masks is not None:
                Words, stride = _stored_mask(Masks, mask_tiles, tiles, first_query, first_key, HIDDEN // DIM)
                # Not `keep`, which the compiler would draw a second time. A weight of zero has no gradient either way.
                store_keep(Words, stride, weights > 0)
        out = _dot(weights, v, out * shrink[:, None])

    at, inside = _tile(queries, length, HIDDEN, DIM, WIDTH)
    tl.store(Out + first.to(tl.int64) * HIDDEN + head * DIM + at, out * (keep_scale / total)[:, None], inside)
    tl.store(LogSums + head.to(tl.int64) * tokens + first + queries, peak + tl.log2(total), queries < length)


@triton.jit(do_not_specialize=_VARYING)
def _backward_queries(
    QKV: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQKV: tl.tensor, LogSums: tl.tensor, Deltas: tl.tensor,
    BiasSums: tl.tensor, Offsets: tl.tensor, Masks: tl.tensor, mask_tiles: tl.tensor,
    tokens: tl.tensor, tiles: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dQ, and for the next kernel each query's delta: the dot product of its output and that one's gradient."""
    head, first, length, first_query = _locate(Offsets, tiles, HIDDEN // DIM, QUERIES)
    if first_query >= length:
        return
    queries = first_query + tl.arange(0, QUERIES)
    qkv_start = first.to(tl.int64) * (3 * HIDDEN) + head * DIM
    out_start = first.to(tl.int64) * HIDDEN + head * DIM
    query_stats = head.to(tl.int64) * tokens + first + queries

    at, inside = _tile(queries, length, HIDDEN, DIM, WIDTH)
    d_out = tl.load(DOut + out_start + at, inside, 0.0)
    delta = tl.sum(d_out.to(tl.float32) * tl.load(Out + out_start + at, inside, 0.0).to(tl.float32), 1)
    delta /= keep_scale  # so that dropout's scale is applied once, after the loop
    tl.store(Deltas + query_stats, delta, queries < length)
    log_sum = tl.load(LogSums + query_stats, queries < length, 0.0)
    at, inside = _tile(queries, length, 3 * HIDDEN, DIM, WIDTH)
    q = tl.load(QKV + qkv_start + at, inside, 0.0)

    d_q = tl.zeros([QUERIES, WIDTH], tl.float32)
    if Masks is not None:
        tl.assume(length > 0)
    for first_key in range(0, length, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        key_at, key_inside = _tile(keys, length, 3 * HIDDEN, DIM, WIDTH)
        k = tl.load(QKV + qkv_start + HIDDEN + key_at, key_inside, 0.0)
        v = tl.load(QKV + qkv_start + 2 * HIDDEN + key_at, key_inside, 0.0)
        weights = tl.exp2(_dot(q, tl.trans(k)) * (SCALE * _LOG2_E) - log_sum[:, None])
        # Past the end a key is zero, but its weight can overflow, and infinity times zero is not zero.
        weights = tl.where(keys[None, :] < length, weights, 0.0)
        d_weights = _dot(d_out, tl.trans(v))
        if DROPOUT:
            if Masks is None:
                keep = keep_scores(seed, threshold, head, first, first_query, first_key, QUERIES, KEYS, BY_KEY=False)
            else:
                Words, stride = _stored_mask(Masks, mask_tiles, tiles, first_query, first_key, HIDDEN // DIM)
                keep = load_keep(Words, stride, QUERIES, BY_KEY=False)
            d_weights = tl.where(keep, d_weights, 0.0)
        d_q = _dot(weights * (d_weights - delta[:, None]), k, d_q)
    d_q *= SCALE * keep_scale
    tl.store(DQKV + qkv_start + at, d_q, inside)
    if BiasSums is not None:
        _store_column_sums(BiasSums, d_q, inside, HIDDEN, DIM)


@triton.jit(do_not_specialize=_VARYING)
def _backward_keys(
    QKV: tl.tensor, DOut: tl.tensor, DQKV: tl.tensor, LogSums: tl.tensor, Deltas: tl.tensor,
    BiasSums: tl.tensor, Offsets: tl.tensor, Masks: tl.tensor, mask_tiles: tl.tensor,
    tokens: tl.tensor, tiles: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dK and dV. Scores are [keys, queries] here, so that they feed the next product as they are."""
    head, first, length, first_key = _locate(Offsets, tiles, HIDDEN // DIM, KEYS)
    if first_key >= length:
        return
    qkv_start = first.to(tl.int64) * (3 * HIDDEN) + head * DIM
    DOut += first.to(tl.int64) * HIDDEN + head * DIM
    stats_start = head.to(tl.int64) * tokens + first
    at, inside = _tile(first_key + tl.arange(0, KEYS), length, 3 * HIDDEN, DIM, WIDTH)
    k = tl.load(QKV + qkv_start + HIDDEN + at, inside, 0.0)
    v = tl.load(QKV + qkv_start + 2 * HIDDEN + at, inside, 0.0)

    d_k = tl.zeros([KEYS, WIDTH], tl.float32)
    d_v = tl.zeros([KEYS, WIDTH], tl.float32)
    tl.assume(length > 0)
    for first_query in range(0, length, QUERIES):
        # Queries past the end load as zeros, and so add nothing. Keys past the end are never stored.
        queries = first_query + tl.arange(0, QUERIES)
        query_at, query_inside = _tile(queries, length, 3 * HIDDEN, DIM, WIDTH)
        q = tl.load(QKV + qkv_start + query_at, query_inside, 0.0)
        query_at, query_inside = _tile(queries, length, HIDDEN, DIM, WIDTH)
        d_out = tl.load(DOut + query_at, query_inside, 0.0)
        log_sum = tl.load(LogSums + stats_start + queries, queries < length, 0.0)
        delta = tl.load(Deltas + stats_start + queries, queries < length, 0.0)

        weights = tl.exp2(_dot(k, tl.trans(q)) * (SCALE * _LOG2_E) - log_sum[None, :])
        kept = weights
        if DROPOUT:
            if Masks is None:
                keep = keep_scores(seed, threshold, head, first, first_query, first_key, QUERIES, KEYS, BY_KEY=True)
            else:
                Words, stride = _stored_mask(Masks, mask_tiles, tiles, first_query, first_key, HIDDEN // DIM)
                keep = load_keep(Words, stride, QUERIES, BY_KEY=True)
            kept = tl.where(keep, weights, 0.0)
        d_v = _dot(kept, d_out, d_v)
        d_k = _dot(kept * _dot(v, tl.trans(d_out)) - weights * delta[None, :], q, d_k)
    tl.store(DQKV + qkv_start + HIDDEN + at, d_k * (SCALE * keep_scale), inside)
    d_v *= keep_scale
    tl.store(DQKV + qkv_start + 2 * HIDDEN + at, d_v, inside)
    if BiasSums is not None:  # not for dK: softmax ignores the keys' bias, so its gradient is zero
        _store_column_sums(BiasSums + 2 * HIDDEN, d_v, inside, HIDDEN, DIM)


@triton.jit(do_not_specialize=_VARYING)
def _backward_whole(
    QKV: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQKV: tl.tensor, LogSums: tl.tensor,
    BiasSums: tl.tensor, Offsets: tl.tensor, Masks: tl.tensor, mask_tiles: tl.tensor,
    tokens: tl.tensor, tiles: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dQ, dK and dV of a sequence of at most KEYS tokens, and reads each input once."""
    head, first, length, first_key = _locate(Offsets, tiles, HIDDEN // DIM, KEYS)
    if length == 0:
        return
    qkv_start = first.to(tl.int64) * (3 * HIDDEN) + head * DIM
    out_start = first.to(tl.int64) * HIDDEN + head * DIM
    LogSums += head.to(tl.int64) * tokens + first
    keys = tl.arange(0, KEYS)
    at, inside = _tile(keys, length, 3 * HIDDEN, DIM, WIDTH)
    k = tl.load(QKV + qkv_start + HIDDEN + at, inside, 0.0)
    v = tl.load(QKV + qkv_start + 2 * HIDDEN + at, inside, 0.0)

    d_k = tl.zeros([KEYS, WIDTH], tl.float32)
    d_v = tl.zeros([KEYS, WIDTH], tl.float32)
    d_q_sums = tl.zeros([WIDTH, QUERIES], tl.float32)
    tl.assume(length > 0)
    for first_query in range(0, length, QUERIES):
        queries = first_query + tl.arange(0, QUERIES)
        out_at, query_inside = _tile(queries, length, HIDDEN, DIM, WIDTH)
        d_out = tl.load(DOut + out_start + out_at, query_inside, 0.0)
        out = tl.load(Out + out_start + out_at, query_inside, 0.0)
        delta = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1) * (1 / keep_scale)
        log_sum = tl.load(LogSums + queries, queries < length, 0.0)
        query_at, query_inside = _tile(queries, length, 3 * HIDDEN, DIM, WIDTH)
        q = tl.load(QKV + qkv_start + query_at, query_inside, 0.0)

        weights = tl.exp2(_dot(k, tl.trans(q)) * (SCALE * _LOG2_E) - log_sum[None, :])
        weights = tl.where(keys[:, None] < length, weights, 0.0)  # past the end they can overflow, and would reach dQ
        kept = weights
        if DROPOUT:
            keep = keep_scores(seed, threshold, head, first, first_query, first_key, QUERIES, KEYS, BY_KEY=True)
            kept = tl.where(keep, weights, 0.0)
        d_v = _dot(kept, d_out, d_v)
        d_scores = (kept * _dot(v, tl.trans(d_out)) - weights * delta[None, :]).to(q.dtype)
        d_k = _dot(d_scores, q, d_k)
        d_q = _dot(tl.trans(k), d_scores) * (SCALE * keep_scale)  # [WIDTH, QUERIES], which has a tensor core's 64 rows
        tl.store(DQKV + qkv_start + query_at, tl.trans(d_q), query_inside)
        d_q_sums += d_q
    tl.store(DQKV + qkv_start + HIDDEN + at, d_k * (SCALE * keep_scale), inside)
    d_v *= keep_scale
    tl.store(DQKV + qkv_start + 2 * HIDDEN + at, d_v, inside)
    if BiasSums is not None:
        _store_column_sums(BiasSums, tl.trans(d_q_sums), True, HIDDEN, DIM)
        _store_column_sums(BiasSums + 2 * HIDDEN, d_v, inside, HIDDEN, DIM)


def _launch(
    kernel: Any, tiles: Tiles, rows: int, *tensors: Tensor | None,
    sequences: Sequences, rng: DropoutRng, masks: Tensor | None,
) -> None:  # fmt: skip
    """A program for each head and each `rows` rows of each sequence. The first tensor is qkv."""
    tokens, _, heads, dim = cast(Tensor, tensors[0]).shape
    per_sequence = -(-sequences.longest // rows)
    if tokens:
        kernel[(len(sequences) * per_sequence * heads,)](
            *tensors, sequences.offsets, masks, 0 if masks is None else masks.shape[3],
            tokens, per_sequence, rng.seed, rng.threshold, rng.scale,
            HIDDEN=heads * dim, DIM=dim, WIDTH=max(16, 1 << (dim - 1).bit_length()), SCALE=dim**-0.5,
            DROPOUT=rng.threshold > 0, QUERIES=tiles.queries, KEYS=tiles.keys,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, added_bias: Tensor | None, sequences: Sequences, rng: DropoutRng, tiles: TileSet
    ) -> Tensor:
        tokens, _, heads, dim = qkv.shape
        out = qkv.new_empty(tokens, heads, dim)
        log_sums = qkv.new_empty(heads, tokens, dtype=torch.float32)
        masks = None
        if tiles.stores_masks and rng.threshold:
            # Whole tiles of the forward pass, so that no access needs a bound.
            assert all(one.keys == 64 and one.queries <= tiles.forward.queries for one in tiles[:3])
            mask_tiles = -(-sequences.longest // tiles.forward.queries) * tiles.forward.queries // 64
            masks = qkv.new_empty(len(sequences), heads, 4 * mask_tiles, mask_tiles, 32, dtype=torch.int32)
        ctx.tiles, ctx.shared = tiles, {"sequences": sequences, "rng": rng}
        _launch(_forward, tiles.forward, tiles.forward.queries, qkv, out, log_sums, **ctx.shared, masks=masks)
        ctx.save_for_backward(qkv, out, log_sums, masks)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, out, log_sums, masks = ctx.saved_tensors
        by_query, by_key, whole = ctx.tiles.backward_queries, ctx.tiles.backward_keys, ctx.tiles.backward_whole
        shared = ctx.shared | {"masks": masks}
        sequences, hidden = ctx.shared["sequences"], qkv.shape[2] * qkv.shape[3]
        is_whole = whole is not None and sequences.longest <= whole.keys
        d_out, d_qkv = d_out.contiguous(), torch.empty_like(qkv)
        # A row for each tile's column sums. Zeros, as a program past its sequence's end writes none.
        tiles = len(sequences) * (1 if is_whole else -(-sequences.longest // min(by_query.queries, by_key.keys)))
        sums = qkv.new_zeros(tiles, 3 * hidden, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        if is_whole:
            _launch(_backward_whole, whole, whole.keys, qkv, out, d_out, d_qkv, log_sums, sums, **shared)
        else:
            statistics = (log_sums, torch.empty_like(log_sums), sums)
            _launch(_backward_queries, by_query, by_query.queries, qkv, out, d_out, d_qkv, *statistics, **shared)
            _launch(_backward_keys, by_key, by_key.keys, qkv, d_out, d_qkv, *statistics, **shared)
        return d_qkv, None if sums is None else sums.sum(0).to(qkv.dtype), None, None, None


def attention(
    qkv: Tensor,
    sequences: Sequences,
    dropout: float = 0.0,
    added_bias: Tensor | None = None,
    tiles: TileSet | None = None,
) -> Tensor:
    """Self-attention within each sequence: [tokens, 3, heads, head_dim] -> [tokens, heads, head_dim].

    `added_bias` is a bias that is already in qkv. It gets its gradient here, which saves a pass over qkv's.
    """
    tiles = tiles or choose_tiles(qkv.shape[-1], qkv.element_size())
    return _Attention.apply(qkv.contiguous(), added_bias, sequences, DropoutRng.new(dropout), tiles)


def attend(
    x: Tensor, weight: Tensor, bias: Tensor, sequences: Sequences, heads: int, dropout: float,
    tiles: TileSet | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    qkv, residual = ResidualLinear.apply(x, weight, bias.detach())
    return attention(qkv.unflatten(1, (3, heads, -1)), sequences, dropout, bias, tiles).flatten(1), residual
