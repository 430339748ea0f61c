"""Each operation as its definition, slow and in any precision, with the Triton kernels' own dropout masks.

Given the same state of PyTorch's generator, a function here draws the same masks as the Triton kernel it describes.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bertforge.kernels.dropout import DropoutDraw
from bertforge.kernels.interface import IGNORED, Kernels
from bertforge.kernels.lamb import LambStep
from bertforge.kernels.sequences import Sequences


def philox(left: np.ndarray, right: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
    """Philox 2x32 with 7 rounds."""
    left, right = (np.asarray(word, np.uint64) for word in np.broadcast_arrays(left, right))
    for turn in range(7):
        product = left * np.uint64(0xD256D193)
        left, right = (product >> 32) ^ right ^ np.uint64((key + turn * 0x9E3779B9) % 2**32), product & 0xFFFFFFFF
    return left, right


def _keep(draw: DropoutDraw, left: np.ndarray, right: np.ndarray, word: np.ndarray, half: np.ndarray) -> Tensor:
    words = philox(left, right ^ (draw.seed >> 32), draw.seed % 2**32)
    bits = np.where(word, words[1], words[0])
    return torch.from_numpy(np.where(half, bits >> 16, bits & 0xFFFF) >= draw.threshold)


def feature_mask(draw: DropoutDraw, rows: int, width: int) -> Tensor:
    """[rows, width]"""
    columns = np.arange(width)
    return _keep(draw, np.arange(rows)[:, None], columns // 4, columns & 2, columns & 1)


def score_mask(draw: DropoutDraw, heads: int, first_token: int, length: int) -> Tensor:
    """[heads, queries, keys]"""
    keys = np.arange(length)
    queries, head = keys[:, None], np.arange(heads)[:, None, None]
    return _keep(draw, first_token + (queries & ~8), head * 65536 + keys // 16 * 8 + keys % 8, queries & 8, keys & 8)


def attention(qkv: Tensor, sequences: Sequences, dropout: float = 0.0) -> Tensor:
    draw, outputs = DropoutDraw.new(dropout), []
    for first, length in zip(sequences.host_offsets.tolist(), sequences.lengths.tolist(), strict=False):
        q, k, v = qkv[first : first + length].permute(1, 2, 0, 3)
        weights = (q @ k.transpose(1, 2) / q.shape[-1] ** 0.5).softmax(-1)
        if dropout:
            weights = weights * score_mask(draw, len(q), first, length).to(qkv.device) * draw.scale
        outputs.append((weights @ v).transpose(0, 1))
    return torch.cat(outputs)


def layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    bias: Tensor | float = 0.0,
    dropout: float = 0.0,
    residual: Tensor | float = 0.0,
) -> Tensor:
    draw = DropoutDraw.new(dropout)
    kept = (x + bias) * feature_mask(draw, *x.shape).to(x.device) * draw.scale
    return F.layer_norm(kept + residual, x.shape[1:], scale, shift, eps)


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="none"), logits.argmax(1)


def lamb(step: LambStep) -> None:
    """On one rank, whose segments are whole tensors."""
    beta1, beta2 = step.betas
    for own in step.segments.slices:
        weights, gradient = step.weights[own], step.gradient[own] * step.gradient_scale
        step.exp_avg[own] = beta1 * step.exp_avg[own] + (1 - beta1) * gradient
        step.exp_avg_sq[own] = beta2 * step.exp_avg_sq[own] + (1 - beta2) * gradient**2
        mean, variance = step.exp_avg[own] / (1 - beta1**step.count), step.exp_avg_sq[own] / (1 - beta2**step.count)
        update = mean / (variance.sqrt() + step.eps) + step.weight_decay * weights
        is_scaled = step.trust_ratio and weights.any() and update.any()
        weights -= step.lr * (weights.norm() / update.norm() if is_scaled else 1) * update
        if step.model_weights is not None:
            step.model_weights[own] = weights


def _attend(
    x: Tensor, weight: Tensor, bias: Tensor, sequences: Sequences, heads: int, dropout: float
) -> tuple[Tensor, Tensor]:
    return attention((x @ weight.T + bias).view(len(x), 3, heads, -1), sequences, dropout).flatten(1), x


def _expand(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return F.gelu(x @ weight.T + bias), x


def _project_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor, dropout: float, residual: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> Tensor:
    return layer_norm(x @ weight.T, scale, shift, eps, bias, dropout, residual)


REFERENCE = Kernels("reference", _attend, _expand, _project_add_norm, layer_norm, cross_entropy, lamb)
