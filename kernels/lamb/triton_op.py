"""LAMB in two passes over a flat slice, with clipping and the model's 16-bit copy folded in.

The first pass updates the moments and measures the update; the second applies it. Sums have a fixed order.
"""

from __future__ import annotations

import triton
import triton.language as tl

from bertforge.kernels.lamb.torch_op import LambStep

_SUMMED_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _locate(Blocks: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(the aligned places around this program's block, which of them are in it, whether all are)"""
    start = tl.load(Blocks + 3 * tl.program_id(0))
    stop = tl.load(Blocks + 3 * tl.program_id(0) + 1)
    at = start // BLOCK * BLOCK + tl.arange(0, BLOCK)
    return at, (at >= start) & (at < stop), stop - start == BLOCK


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor, FULL: tl.constexpr) -> tl.tensor:
    """A mask with unknown edges forbids 16-byte accesses, so full blocks go without."""
    return tl.load(pointers) if FULL else tl.load(pointers, inside, 0.0)


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor, FULL: tl.constexpr) -> None:
    if FULL:
        tl.store(pointers, values)
    else:
        tl.store(pointers, values, inside)


@triton.jit
def _measure_block(
    Weights: tl.tensor, Gradient: tl.tensor, ExpAvg: tl.tensor, ExpAvgSq: tl.tensor, Squares: tl.tensor,
    at: tl.tensor, inside: tl.tensor, gradient_scale: tl.tensor, share1: tl.tensor, share2: tl.tensor,
    correction1: tl.tensor, correction2: tl.tensor, eps: tl.tensor, weight_decay: tl.tensor, FULL: tl.constexpr,
) -> None:  # fmt: skip
    weights = _load(Weights + at, inside, FULL)
    gradient = _load(Gradient + at, inside, FULL) * gradient_scale
    exp_avg = _load(ExpAvg + at, inside, FULL)
    exp_avg_sq = _load(ExpAvgSq + at, inside, FULL)
    exp_avg += share1 * (gradient - exp_avg)
    exp_avg_sq += share2 * (gradient * gradient - exp_avg_sq)
    update = exp_avg * correction1 / (tl.sqrt(exp_avg_sq * correction2) + eps) + weight_decay * weights
    _store(ExpAvg + at, exp_avg, inside, FULL)
    _store(ExpAvgSq + at, exp_avg_sq, inside, FULL)
    _store(Gradient + at, update, inside, FULL)
    tl.store(Squares + 2 * tl.program_id(0), tl.sum(weights * weights))
    tl.store(Squares + 2 * tl.program_id(0) + 1, tl.sum(update * update))


@triton.jit
def _measure(
    Weights: tl.tensor, Gradient: tl.tensor, ExpAvg: tl.tensor, ExpAvgSq: tl.tensor, Squares: tl.tensor,
    Blocks: tl.tensor, gradient_scale: tl.tensor, share1: tl.tensor, share2: tl.tensor,
    correction1: tl.tensor, correction2: tl.tensor, eps: tl.tensor, weight_decay: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, is_full = _locate(Blocks, BLOCK)
    if is_full:
        _measure_block(
            Weights, Gradient, ExpAvg, ExpAvgSq, Squares, at, inside,
            gradient_scale, share1, share2, correction1, correction2, eps, weight_decay, FULL=True,
        )  # fmt: skip
    else:
        _measure_block(
            Weights, Gradient, ExpAvg, ExpAvgSq, Squares, at, inside,
            gradient_scale, share1, share2, correction1, correction2, eps, weight_decay, FULL=False,
        )  # fmt: skip


@triton.jit
def _sum_by_segment(Squares: tl.tensor, FirstBlocks: tl.tensor, Sums: tl.tensor) -> None:
    columns = tl.arange(0, 2)
    stop = tl.load(FirstBlocks + tl.program_id(0) + 1)
    sums = tl.zeros([_SUMMED_AT_ONCE, 2], tl.float32)
    for first in range(tl.load(FirstBlocks + tl.program_id(0)), stop, _SUMMED_AT_ONCE):
        blocks = first + tl.arange(0, _SUMMED_AT_ONCE)[:, None]
        sums += tl.load(Squares + 2 * blocks + columns[None, :], blocks < stop, 0.0)
    tl.store(Sums + 2 * tl.program_id(0) + columns, tl.sum(sums, 0))


@triton.jit
def _apply_block(
    Weights: tl.tensor, Update: tl.tensor, ModelWeights: tl.tensor,
    at: tl.tensor, inside: tl.tensor, rate: tl.tensor, FULL: tl.constexpr,
) -> None:  # fmt: skip
    weights = _load(Weights + at, inside, FULL) - rate * _load(Update + at, inside, FULL)
    _store(Weights + at, weights, inside, FULL)
    if ModelWeights is not None:
        _store(ModelWeights + at, weights, inside, FULL)


@triton.jit
def _apply(
    Weights: tl.tensor, Update: tl.tensor, ModelWeights: tl.tensor, Ratios: tl.tensor, Blocks: tl.tensor,
    lr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, is_full = _locate(Blocks, BLOCK)
    if Ratios is not None:
        lr *= tl.load(Ratios + tl.load(Blocks + 3 * tl.program_id(0) + 2))
    if is_full:
        _apply_block(Weights, Update, ModelWeights, at, inside, lr, FULL=True)
    else:
        _apply_block(Weights, Update, ModelWeights, at, inside, lr, FULL=False)


def lamb(step: LambStep) -> None:
    (beta1, beta2), (blocks, first_blocks) = step.betas, step.segments.blocks
    grid, options = (len(blocks),), {"BLOCK": step.segments.block, "num_warps": 8}
    squares, sums = step.weights.new_empty(len(blocks), 2), step.weights.new_empty(len(step.segments.slices), 2)
    # All floats, as Triton would compile anew for an integer.
    factors = [step.gradient_scale, 1 - beta1, 1 - beta2, 1 / (1 - beta1**step.count), 1 / (1 - beta2**step.count)]
    factors = [float(factor) for factor in (*factors, step.eps, step.weight_decay)]
    if len(blocks):
        _measure[grid](step.weights, step.gradient, step.exp_avg, step.exp_avg_sq, squares, blocks, *factors, **options)
        if step.trust_ratio:
            _sum_by_segment[(len(sums),)](squares, first_blocks, sums)
    ratios = step.trust_ratios(sums) if step.trust_ratio else None
    if len(blocks):
        _apply[grid](step.weights, step.gradient, step.model_weights, ratios, blocks, float(step.lr), **options)
