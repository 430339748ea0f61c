"""Attention's forward kernel: a program takes a tile of queries through the keys, with a running softmax.

`tl.assume` says that the loop runs at least once, where ptxas would otherwise serialize its tensor-core instructions.
In the plain loop it would cause a spill on the A100.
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
from bertforge.kernels.dropout.triton_op import keep_scores, store_keep
from bertforge.kernels.fp8.triton_op import record, store_rows


@triton.jit(do_not_specialize=VARYING)
def attention_forward(
    QKV: tl.tensor, Out: tl.tensor, Fp8: tl.tuple, LogSums: tl.tensor,
    Offsets: tl.tensor, Masks: tl.tensor, mask_tiles: tl.tensor,
    tokens: tl.tensor, tiles: tl.tensor, seed: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
    HIDDEN: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    head, first, length, first_query = locate(Offsets, tiles, HIDDEN // DIM, QUERIES)
    if first_query >= length:
        return
    queries = first_query + tl.arange(0, QUERIES)
    QKV += first.to(tl.int64) * (3 * HIDDEN) + head * DIM
    at, inside = tile_at(queries, length, 3 * HIDDEN, DIM, WIDTH)
    q = tl.load(QKV + at, inside, 0.0)

    # With a window, a row may see no key of a tile, or past the end none at all. These starts keep it from NaN, and its
    # first key shrinks them to nothing.
    peak = tl.full([QUERIES], float("-inf") if WINDOW is None else -1e30, tl.float32)
    total = tl.full([QUERIES], 0.0 if WINDOW is None else 1.0, tl.float32)
    out = tl.zeros([QUERIES, WIDTH], tl.float32)
    start, stop = span(first_query, length, QUERIES, WINDOW)
    if Masks is not None:
        tl.assume(stop > start)
    for first_key in range(start, stop, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        key_at, key_inside = tile_at(keys, length, 3 * HIDDEN, DIM, WIDTH)
        k = tl.load(QKV + HIDDEN + key_at, key_inside, 0.0)
        v = tl.load(QKV + 2 * HIDDEN + key_at, key_inside, 0.0)
        scores = tl.where(is_visible(queries, keys, first_key, length, WINDOW), dot(q, tl.trans(k)), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak
        if DROPOUT:
            keep = keep_scores(seed, threshold, head, first, first_query, first_key, QUERIES, KEYS, BY_KEY=False)
            weights = tl.where(keep, weights, 0.0)
            if Masks is not None:
                Words, stride = stored_mask(Masks, mask_tiles, tiles, first_query, first_key, HIDDEN // DIM)
                # Not `keep`, which the compiler would draw a second time. A weight of zero has no gradient either way.
                store_keep(Words, stride, weights > 0)
        out = dot(weights, v, out * shrink[:, None])

    at, inside = tile_at(queries, length, HIDDEN, DIM, WIDTH)
    out_start = first.to(tl.int64) * HIDDEN + head * DIM
    out = (out * (keep_scale / total)[:, None]).to(q.dtype)
    tl.store(Out + out_start + at, out, inside)
    tl.store(LogSums + head.to(tl.int64) * tokens + first + queries, peak + tl.log2(total), queries < length)
    if Fp8 is not None:
        record(Fp8, store_rows(Fp8, out_start + at, out, inside))
