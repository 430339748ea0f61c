"""Dropout masks inside kernels. A mask is a function of the seed and the element's place, never of the tiling.

Random bits come from Philox (Salmon et al., 2011), 16 for each element. A call's elements are chosen to be those that
one thread holds, so no call is made twice and no mask moves between threads.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _draw_four(seed: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Philox 2x32 with 7 rounds on the counters (left, right): [a, b] -> [a, b, word, half], in the top 16 bits."""
    # The key has room for only half of the seed.
    left, right = tl.broadcast(left.to(tl.uint32), right.to(tl.uint32) ^ (seed >> 32).to(tl.uint32))
    key = seed.to(tl.uint32)
    for _ in tl.static_range(7):
        product = left.to(tl.uint64) * 0xD256D193  # one instruction for both halves
        left, right = (product >> 32).to(tl.uint32) ^ key ^ right, product.to(tl.uint32)
        key = tl.add(key, 0x9E3779B9, sanitize_overflow=False)
    words = tl.join(left, right)
    return tl.join(words << 16, words)


@triton.jit
def keep_features(seed: tl.tensor, threshold: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, WIDTH]. A call covers four neighbours."""
    bits = _draw_four(seed, rows[:, None], tl.arange(0, WIDTH // 4)[None, :])
    return tl.reshape(bits, [rows.shape[0], WIDTH]) >= threshold.to(tl.uint32) << 16


@triton.jit
def keep_scores(
    seed: tl.tensor, threshold: tl.tensor, head: tl.tensor, first_token: tl.tensor,
    first_query: tl.tensor, first_key: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr, BY_KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of the sequence at `first_token`: [QUERIES, KEYS], or [KEYS, QUERIES] if BY_KEY, with edges at 16s.

    A call covers queries q and q + 8 with keys k and k + 8. After a tensor-core product these four are with one thread,
    whichever way round the tile is.
    """
    pairs = tl.arange(0, QUERIES // 2)
    queries = first_token + first_query + (pairs // 8 * 16 + pairs % 8)
    keys = (head << 16) + first_key // 2 + tl.arange(0, KEYS // 2)
    if BY_KEY:
        bits = tl.reshape(_draw_four(seed, queries[None, :], keys[:, None]), [KEYS // 16, 8, QUERIES // 16, 8, 2, 2])
        bits = tl.reshape(tl.permute(bits, (0, 5, 1, 2, 4, 3)), [KEYS, QUERIES])
    else:
        bits = tl.reshape(_draw_four(seed, queries[:, None], keys[None, :]), [QUERIES // 16, 8, KEYS // 16, 8, 2, 2])
        bits = tl.reshape(tl.permute(bits, (0, 4, 1, 2, 5, 3)), [QUERIES, KEYS])
    return bits >= threshold.to(tl.uint32) << 16


@triton.jit
def _bits_of_a_word() -> tl.tensor:
    """[2, 8, 2]: the bit of (query // 8 % 2, key // 8, key % 2). One thread holds these 32 of a tile of 64 keys."""
    places = tl.arange(0, 2)[:, None, None] * 16 + tl.arange(0, 8)[None, :, None] * 2 + tl.arange(0, 2)[None, None, :]
    return tl.full([2, 8, 2], 1, tl.int32) << places


@triton.jit
def _word_offsets(stride: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """[query // 16, query % 8, key % 8 // 2]"""
    within = tl.arange(0, 8)[None, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    return tl.arange(0, QUERIES // 16)[:, None, None] * stride + within


@triton.jit
def store_keep(Words: tl.tensor, stride: tl.tensor, keep: tl.tensor) -> None:
    """A [queries, 64] mask as bits, 32 words for each 16 queries and `stride` apart."""
    QUERIES: tl.constexpr = keep.shape[0]
    bits = tl.where(tl.reshape(keep, [QUERIES // 16, 2, 8, 8, 4, 2]), _bits_of_a_word()[None, :, None, :, None, :], 0)
    tl.store(Words + _word_offsets(stride, QUERIES), tl.sum(tl.sum(tl.sum(bits, 5), 3), 1))


@triton.jit
def load_keep(Words: tl.tensor, stride: tl.tensor, QUERIES: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    """What `store_keep` was given, or its transpose if BY_KEY."""
    words = tl.load(Words + _word_offsets(stride, QUERIES))
    bits = words[:, None, :, None, :, None] & _bits_of_a_word()[None, :, None, :, None, :]
    if BY_KEY:
        bits = tl.reshape(tl.permute(bits, (3, 4, 5, 0, 1, 2)), [64, QUERIES])
    else:
        bits = tl.reshape(bits, [QUERIES, 64])
    return bits != 0
