"""Attention's backward kernels: one for dQ, and one for dK and dV.

Each recomputes the scores, which costs two more matrix products than a single kernel would, but needs no atomics: every
address has one writer, and results repeat. Where one program can hold all the keys of a sequence, a single kernel needs
none either.

`tl.assume` says that a loop runs at least once, where ptxas would otherwise serialize its tensor-core instructions.
"""

from __future__ import annotations

import triton
import triton.language as tl

from bertforge.kernels.attention.triton_parts import (
    LOG2_E,
    VARYING,
    dot,
    is_visible,
    locate,
    span,
    stored_mask,
    tile_at,
)
from bertforge.kernels.dropout.triton_op import keep_scores, load_keep
from bertforge.kernels.fp8.triton_op import record, store_rows
from bertforge.kernels.rotary.triton_op import turn_back


@triton.jit
def _store_column_sums(
    Sums: tl.tensor, tile: tl.tensor, inside: tl.tensor, HIDDEN: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Into this head's columns of this tile's own row of Sums."""
    columns, heads = tl.arange(0, tile.shape[1]), HIDDEN // DIM
    Sums += (tl.program_id(0) // heads).to(tl.int64) * (3 * HIDDEN) + tl.program_id(0) % heads * DIM
    tl.store(Sums + columns, tl.sum(tl.where(inside, tile, 0.0), 0), columns < DIM)


@triton.jit
def _store_gradient(
    DQKV: tl.tensor, Fp8: tl.tuple, start: tl.tensor, at: tl.tensor, tile: tl.tensor, inside: tl.tensor,
    TYPE: tl.constexpr,
) -> None:  # fmt: skip
    """Into the one of DQKV and Fp8 that is not None."""
    if Fp8 is None:
        tl.store(DQKV + start + at, tile, inside)
    else:
        record(Fp8, store_rows(Fp8, start + at, tile.to(TYPE), inside))


@triton.jit(do_not_specialize=VARYING)
def attention_backward_queries(
    QKV: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQKV: tl.tensor, Fp8: tl.tuple,
    LogSums: tl.tensor, Deltas: tl.tensor,
    BiasSums: tl.tensor, Rotation: tl.tensor, Offsets: tl.tensor, Masks: tl.tensor, mask_tiles: tl.tensor,
    tokens: tl.tensor, tiles: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dQ, and for the next kernel each query's delta: the dot product of its output and that one's gradient."""
    head, first, length, first_query = locate(Offsets, tiles, HIDDEN // DIM, QUERIES)
    if first_query >= length:
        return
    queries = first_query + tl.arange(0, QUERIES)
    qkv_start = first.to(tl.int64) * (3 * HIDDEN) + head * DIM
    out_start = first.to(tl.int64) * HIDDEN + head * DIM
    query_stats = head.to(tl.int64) * tokens + first + queries

    at, inside = tile_at(queries, length, HIDDEN, DIM, WIDTH)
    d_out = tl.load(DOut + out_start + at, inside, 0.0)
    delta = tl.sum(d_out.to(tl.float32) * tl.load(Out + out_start + at, inside, 0.0).to(tl.float32), 1)
    delta /= keep_scale  # so that dropout's scale is applied once, after the loop
    tl.store(Deltas + query_stats, delta, queries < length)
    log_sum = tl.load(LogSums + query_stats, queries < length, 0.0)
    at, inside = tile_at(queries, length, 3 * HIDDEN, DIM, WIDTH)
    q = tl.load(QKV + qkv_start + at, inside, 0.0)

    d_q = tl.zeros([QUERIES, WIDTH], tl.float32)
    start, stop = span(first_query, length, QUERIES, WINDOW)
    if Masks is not None:
        tl.assume(stop > start)
    for first_key in range(start, stop, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        key_at, key_inside = tile_at(keys, length, 3 * HIDDEN, DIM, WIDTH)
        k = tl.load(QKV + qkv_start + HIDDEN + key_at, key_inside, 0.0)
        v = tl.load(QKV + qkv_start + 2 * HIDDEN + key_at, key_inside, 0.0)
        weights = tl.exp2(dot(q, tl.trans(k)) * (SCALE * LOG2_E) - log_sum[:, None])
        # Past the end a key is zero, but its weight can overflow, and infinity times zero is not zero.
        weights = tl.where(is_visible(queries, keys, first_key, length, WINDOW), weights, 0.0)
        d_weights = dot(d_out, tl.trans(v))
        if DROPOUT:
            if Masks is None:
                keep = keep_scores(seed, threshold, head, first, first_query, first_key, QUERIES, KEYS, BY_KEY=False)
            else:
                Words, stride = stored_mask(Masks, mask_tiles, tiles, first_query, first_key, HIDDEN // DIM)
                keep = load_keep(Words, stride, QUERIES, BY_KEY=False)
            d_weights = tl.where(keep, d_weights, 0.0)
        d_q = dot(weights * (d_weights - delta[:, None]), k, d_q)
    d_q *= SCALE * keep_scale
    if Rotation is not None:
        d_q = turn_back(d_q, Rotation + first.to(tl.int64) * DIM, queries, length)
    _store_gradient(DQKV, Fp8, qkv_start, at, d_q, inside, q.dtype)
    if BiasSums is not None:
        _store_column_sums(BiasSums, d_q, inside, HIDDEN, DIM)


@triton.jit(do_not_specialize=VARYING)
def attention_backward_keys(
    QKV: tl.tensor, DOut: tl.tensor, DQKV: tl.tensor, Fp8: tl.tuple, LogSums: tl.tensor, Deltas: tl.tensor,
    BiasSums: tl.tensor, Rotation: tl.tensor, Offsets: tl.tensor, Masks: tl.tensor, mask_tiles: tl.tensor,
    tokens: tl.tensor, tiles: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dK and dV. Scores are [keys, queries] here, so that they feed the next product as they are."""
    head, first, length, first_key = locate(Offsets, tiles, HIDDEN // DIM, KEYS)
    if first_key >= length:
        return
    qkv_start = first.to(tl.int64) * (3 * HIDDEN) + head * DIM
    DOut += first.to(tl.int64) * HIDDEN + head * DIM
    stats_start = head.to(tl.int64) * tokens + first
    keys = first_key + tl.arange(0, KEYS)
    at, inside = tile_at(keys, length, 3 * HIDDEN, DIM, WIDTH)
    k = tl.load(QKV + qkv_start + HIDDEN + at, inside, 0.0)
    v = tl.load(QKV + qkv_start + 2 * HIDDEN + at, inside, 0.0)

    d_k = tl.zeros([KEYS, WIDTH], tl.float32)
    d_v = tl.zeros([KEYS, WIDTH], tl.float32)
    start, stop = span(first_key, length, KEYS, WINDOW)
    tl.assume(stop > start)
    for first_query in range(start, stop, QUERIES):
        # Queries past the end load as zeros, and so add nothing. Keys past the end are never stored.
        queries = first_query + tl.arange(0, QUERIES)
        query_at, query_inside = tile_at(queries, length, 3 * HIDDEN, DIM, WIDTH)
        q = tl.load(QKV + qkv_start + query_at, query_inside, 0.0)
        query_at, query_inside = tile_at(queries, length, HIDDEN, DIM, WIDTH)
        d_out = tl.load(DOut + query_at, query_inside, 0.0)
        if Rotation is None:
            log_sum = tl.load(LogSums + stats_start + queries, queries < length, 0.0)
            delta = tl.load(Deltas + stats_start + queries, queries < length, 0.0)
        else:
            # Triton 3.6 turns the two small loads above into 32 for each thread. This one takes a few more registers,
            # which BERT's dropout does not leave.
            Both = tl.where(tl.arange(0, 2)[None, :] == 0, LogSums, Deltas) + stats_start
            log_sum, delta = tl.split(tl.load(Both + queries[:, None], queries[:, None] < length, 0.0))

        weights = tl.exp2(dot(k, tl.trans(q)) * (SCALE * LOG2_E) - log_sum[None, :])
        if WINDOW is not None:  # unsigned, so that one comparison tests both edges
            into_window = tl.arange(0, QUERIES)[None, :] + (first_query + WINDOW - keys)[:, None]
            weights = tl.where(into_window.to(tl.uint32) <= 2 * WINDOW, weights, 0.0)
        kept = weights
        if DROPOUT:
            if Masks is None:
                keep = keep_scores(seed, threshold, head, first, first_query, first_key, QUERIES, KEYS, BY_KEY=True)
            else:
                Words, stride = stored_mask(Masks, mask_tiles, tiles, first_query, first_key, HIDDEN // DIM)
                keep = load_keep(Words, stride, QUERIES, BY_KEY=True)
            kept = tl.where(keep, weights, 0.0)
        d_v = dot(kept, d_out, d_v)
        d_k = dot(kept * dot(v, tl.trans(d_out)) - weights * delta[None, :], q, d_k)
    d_k *= SCALE * keep_scale
    if Rotation is not None:
        d_k = turn_back(d_k, Rotation + first.to(tl.int64) * DIM, keys, length)
    _store_gradient(DQKV, Fp8, qkv_start + HIDDEN, at, d_k, inside, k.dtype)
    d_v *= keep_scale
    _store_gradient(DQKV, Fp8, qkv_start + 2 * HIDDEN, at, d_v, inside, k.dtype)
    if BiasSums is not None:  # not for dK: softmax ignores the keys' bias, so its gradient is zero
        _store_column_sums(BiasSums + 2 * HIDDEN, d_v, inside, HIDDEN, DIM)


@triton.jit(do_not_specialize=VARYING)
def attention_backward_whole(
    QKV: tl.tensor, Out: tl.tensor, DOut: tl.tensor, DQKV: tl.tensor, Fp8: tl.tuple, LogSums: tl.tensor,
    BiasSums: tl.tensor, Offsets: tl.tensor, Masks: tl.tensor, mask_tiles: tl.tensor,
    tokens: tl.tensor, tiles: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dQ, dK and dV of a sequence of at most KEYS tokens, and reads each input once."""
    head, first, length, first_key = locate(Offsets, tiles, HIDDEN // DIM, KEYS)
    if length == 0:
        return
    qkv_start = first.to(tl.int64) * (3 * HIDDEN) + head * DIM
    out_start = first.to(tl.int64) * HIDDEN + head * DIM
    LogSums += head.to(tl.int64) * tokens + first
    keys = tl.arange(0, KEYS)
    at, inside = tile_at(keys, length, 3 * HIDDEN, DIM, WIDTH)
    k = tl.load(QKV + qkv_start + HIDDEN + at, inside, 0.0)
    v = tl.load(QKV + qkv_start + 2 * HIDDEN + at, inside, 0.0)

    d_k = tl.zeros([KEYS, WIDTH], tl.float32)
    d_v = tl.zeros([KEYS, WIDTH], tl.float32)
    d_q_sums = tl.zeros([WIDTH, QUERIES], tl.float32)
    tl.assume(length > 0)
    for first_query in range(0, length, QUERIES):
        queries = first_query + tl.arange(0, QUERIES)
        out_at, query_inside = tile_at(queries, length, HIDDEN, DIM, WIDTH)
        d_out = tl.load(DOut + out_start + out_at, query_inside, 0.0)
        out = tl.load(Out + out_start + out_at, query_inside, 0.0)
        delta = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1) * (1 / keep_scale)
        log_sum = tl.load(LogSums + queries, queries < length, 0.0)
        query_at, query_inside = tile_at(queries, length, 3 * HIDDEN, DIM, WIDTH)
        q = tl.load(QKV + qkv_start + query_at, query_inside, 0.0)

        weights = tl.exp2(dot(k, tl.trans(q)) * (SCALE * LOG2_E) - log_sum[None, :])
        weights = tl.where(keys[:, None] < length, weights, 0.0)  # past the end they can overflow, and would reach dQ
        kept = weights
        if DROPOUT:
            keep = keep_scores(seed, threshold, head, first, first_query, first_key, QUERIES, KEYS, BY_KEY=True)
            kept = tl.where(keep, weights, 0.0)
        d_v = dot(kept, d_out, d_v)
        d_scores = (kept * dot(v, tl.trans(d_out)) - weights * delta[None, :]).to(q.dtype)
        d_k = dot(d_scores, q, d_k)
        d_q = dot(tl.trans(k), d_scores) * (SCALE * keep_scale)  # [WIDTH, QUERIES], which has a tensor core's 64 rows
        _store_gradient(DQKV, Fp8, qkv_start, query_at, tl.trans(d_q), query_inside, k.dtype)
        d_q_sums += d_q
    _store_gradient(DQKV, Fp8, qkv_start + HIDDEN, at, d_k * (SCALE * keep_scale), inside, k.dtype)
    d_v *= keep_scale
    _store_gradient(DQKV, Fp8, qkv_start + 2 * HIDDEN, at, d_v, inside, k.dtype)
    if BiasSums is not None:
        _store_column_sums(BiasSums, tl.trans(d_q_sums), True, HIDDEN, DIM)
        _store_column_sums(BiasSums + 2 * HIDDEN, d_v, inside, HIDDEN, DIM)
