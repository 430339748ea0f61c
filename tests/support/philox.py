"""The kernels' dropout masks, worked out in NumPy from the published definition of Philox 2x32."""

import numpy as np
import torch


def philox(left, right, key):
    left, right = (np.asarray(word, np.uint64) for word in np.broadcast_arrays(left, right))
    for turn in range(7):
        high, low = np.divmod(left * np.uint64(0xD256D193), np.uint64(2**32))
        left, right = high ^ right ^ np.uint64((key + turn * 0x9E3779B9) % 2**32), low
    return left, right


def _keep(draw, left, right, word, half):
    words = philox(left, right ^ (draw.seed >> 32), draw.seed % 2**32)
    bits = np.where(word, words[1], words[0])
    return torch.from_numpy(np.where(half, bits // 65536, bits % 65536) >= draw.threshold)


def feature_mask(draw, rows, width):
    """[rows, width]"""
    columns = np.arange(width)
    return _keep(draw, np.arange(rows)[:, None], columns // 4, columns & 2, columns & 1)


def score_mask(draw, heads, first_token, length):
    """[heads, queries, keys]"""
    keys = np.arange(length)
    queries, head = keys[:, None], np.arange(heads)[:, None, None]
    return _keep(draw, first_token + (queries & ~8), head * 65536 + keys // 16 * 8 + keys % 8, queries & 8, keys & 8)
