"""Dropout masks inside kernels. A mask is a function of the seed and the element's place, never of the tiling."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _keep_eight(seed: tl.tensor, threshold: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Eight decisions for each counter (a, b, c), from one Philox call: [rows, calls] -> [rows, calls, 2, 2, 2]."""
    zero = tl.zeros_like(a + b)
    # Seven rounds are the fewest with which Philox passes BigCrush.
    w0, w1, w2, w3 = tl.philox(seed, a + zero, b + zero, c + zero, zero, 7)
    words = tl.join(tl.join(w0, w1), tl.join(w2, w3))
    limit = threshold.to(tl.uint32) << 16
    return tl.join((words << 16) >= limit, words >= limit)


@triton.jit
def keep_features(seed: tl.tensor, threshold: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, WIDTH]. A call covers eight neighbours, which one thread loads together."""
    keep = _keep_eight(seed, threshold, tl.arange(0, WIDTH // 8)[None, :], rows[:, None], 0)
    return tl.reshape(keep, [rows.shape[0], WIDTH])


@triton.jit
def keep_scores(
    seed: tl.tensor, threshold: tl.tensor, head: tl.tensor, tokens: tl.tensor, first_key: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """[tokens, KEYS], for queries at `tokens` of the flat axis and keys from `first_key` of their sequence on.

    A call covers keys 2t + 8j and 2t + 8j + 1 (j = 0..3) of a run of 32: those that one thread holds after a
    tensor-core product, so no mask moves between threads. KEYS and `first_key` are multiples of 32.
    """
    calls = first_key // 8 + tl.arange(0, KEYS // 8)
    keep = _keep_eight(seed, threshold, calls[None, :], tokens[:, None], head)
    by_thread = tl.reshape(keep, [tokens.shape[0], KEYS // 32, 4, 4, 2])
    return tl.reshape(tl.permute(by_thread, (0, 1, 3, 2, 4)), [tokens.shape[0], KEYS])
