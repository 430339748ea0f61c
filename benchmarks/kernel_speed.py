"""A family's kernels, forward and backward with its dropout, beside their peers; and cuBLAS's rate on its shapes."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import Figures, Scale, attempt
from bertforge.kernels.add_norm import torch_op as add_norm_torch
from bertforge.kernels.add_norm import triton_op as add_norm_triton
from bertforge.kernels.attention import torch_op as attention_torch
from bertforge.kernels.attention import triton_op as attention_triton
from bertforge.kernels.fp8.operands import E4M3, E5M2, Operand
from bertforge.kernels.fp8.product import multiply
from bertforge.kernels.fp8.torch_op import cast, transpose
from bertforge.kernels.geglu import torch_op as geglu_torch
from bertforge.kernels.geglu import triton_op as geglu_triton
from bertforge.kernels.layer_norm import triton_op as layer_norm_triton
from bertforge.kernels.linear import add_product
from bertforge.kernels.selection.self_check import check_kernels, needing_gradients
from bertforge.kernels.sequences import Sequences
from bertforge.kernels.triton_set import TRITON

_BERT_DROPOUT = 0.1
_MOST_HOST_SHARE = 0.9
_SUSTAINED_SECONDS = 0.5  # for each shape, so that the card settles at the clock which its power limit allows
_PASSES = ("forward", "input gradient", "weight gradient")
Rivals = dict[str, Callable[[], Callable[[], object]]]


def _random(scale: Scale, *shape: int) -> Tensor:
    return torch.randn(shape, device=scale.device, dtype=scale.dtype, requires_grad=True)


def _both_ways(function: Callable[..., Any], *inputs: Tensor) -> Callable[[], object]:
    d_out = [torch.randn_like(out) for out in needing_gradients(function(*inputs))]
    return lambda: torch.autograd.grad(function(*inputs), inputs, d_out)


def _our_attention(scale: Scale, lengths: np.ndarray, window: int | None = None) -> tuple[Tensor, Sequences, Rivals]:
    heads, sequences = scale.config.heads, Sequences(lengths, scale.device)
    qkv = _random(scale, int(lengths.sum()), 3, heads, scale.config.hidden // heads)
    ours = partial(
        attention_triton.attention, sequences=sequences, dropout=scale.config.attention_dropout, window=window
    )
    return qkv, sequences, {"bertforge": partial(_both_ways, ours, qkv)}


def _ragged_rivals(scale: Scale, seq_len: int, window: int | None = None) -> Rivals:
    qkv, sequences, ours = _our_attention(scale, scale.micro_batch(seq_len).lengths, window)
    dropout, band = scale.config.attention_dropout, {"window_size_left": window, "window_size_right": window}
    ragged = (sequences.offsets, sequences.offsets, sequences.longest, sequences.longest)
    # The peer gets Q, K and V apart, and so is not charged for joining the three gradients.
    parts = [part.detach().contiguous().requires_grad_() for part in qkv.unbind(1)]

    def flash(*qkv: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(*qkv, *ragged, dropout, False, False, **band)[0]

    padded = partial(attention_torch.attention, sequences=sequences, dropout=dropout, window=window)
    return ours | {
        "flash": partial(_both_ways, flash, *parts),
        "bertforge kernels=torch": partial(_both_ways, padded, qkv),
    }


def _dense_rivals(scale: Scale, seq_len: int) -> Rivals:
    """cuDNN keeps one plan for a dense shape. For ragged rows it would build one on every call, and lose by that."""
    qkv, _, ours = _our_attention(scale, np.full(max(1, scale.tokens // seq_len), seq_len))
    parts = [part.detach().contiguous().unflatten(0, (-1, seq_len)).transpose(1, 2) for part in qkv.unbind(1)]

    def dense(backend: SDPBackend, *qkv: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], dropout_p=scale.config.attention_dropout)

    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    leaves = [part.requires_grad_() for part in parts]
    return ours | {name: partial(_both_ways, partial(dense, backend), *leaves) for name, backend in backends.items()}


def _plain_layer_norm(x: Tensor, residual: Tensor, scale: Tensor, shift: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(F.dropout(x + bias, _BERT_DROPOUT) + residual, x.shape[1:], scale, shift, 1e-12)


def _fused_layer_norm(x: Tensor, residual: Tensor, scale: Tensor, shift: Tensor, bias: Tensor) -> Tensor:
    return layer_norm_triton.layer_norm(x, scale, shift, 1e-12, bias, _BERT_DROPOUT, residual)


def compile_peer(function: Any, scale: Scale) -> Any:
    return torch.compile(function, dynamic=False, backend="inductor" if scale.device.type == "cuda" else "aot_eager")


def _fusion_rivals(scale: Scale, fused: Callable[..., Any], plain: Callable[..., Any], *shapes: list[int]) -> Rivals:
    inputs = [_random(scale, *shape) for shape in shapes]
    ways = {"bertforge": fused, "eager": plain, "compiled": compile_peer(plain, scale)}
    return {name: partial(_both_ways, way, *inputs) for name, way in ways.items()}


def _without_dropout(add_norm: Callable[..., Any]) -> Callable[..., Any]:
    return lambda residual, branch, weight: add_norm(residual, branch, 0.0, weight, 1e-5)


def _comparisons(scale: Scale) -> Iterator[tuple[str, Rivals]]:
    config, work = scale.config, scale.config.workload(scale.dtype)
    for length in scale.lengths:
        yield f"attention at {length}", _ragged_rivals(scale, length)
        yield f"attention on full rows at {length}", _dense_rivals(scale, length)
        if work.window:
            yield f"local attention at {length}", _ragged_rivals(scale, length, work.window)
    rows, row = [scale.tokens, config.hidden], [config.hidden]
    if "project_add_norm" in work.operations:
        yield "LayerNorm", _fusion_rivals(scale, _fused_layer_norm, _plain_layer_norm, rows, rows, row, row, row)
    if "add_norm" in work.operations:
        fused, plain = _without_dropout(add_norm_triton.add_norm), _without_dropout(add_norm_torch.add_norm)
        yield "LayerNorm", _fusion_rivals(scale, fused, plain, rows, rows, row)
    if "gated_expand" in work.operations:
        yield "GeGLU", _fusion_rivals(scale, geglu_triton.geglu, geglu_torch.geglu, [scale.tokens, config.mlp_up_width])


def without_a_false_win(timing: dict[str, Any]) -> dict[str, Any]:
    if "ms" in timing and timing["host_ms"] > _MOST_HOST_SHARE * timing["ms"]:
        return timing | {"error": "its time is the host's, and says nothing of its kernels"}
    return timing


def kernels(scale: Scale, figures: Figures) -> None:
    """The untuned ones. The headline's tuning.json has the other candidates' times."""
    verdicts = check_kernels(TRITON, scale.config.workload(scale.dtype), scale.device)
    figures.record("self-check", list(map(str, verdicts)))
    if any(verdict.problem for verdict in verdicts):
        figures.record("error", "a kernel failed its check")
    for title, rivals in _comparisons(scale):
        for name, build in rivals.items():
            timing = attempt(build, scale)
            is_gpu_peer = scale.device.type == "cuda" and name != "bertforge"
            figures.record_rival(title, name, without_a_false_win(timing) if is_gpu_peer else timing)


def _sustained_seconds(product: Callable[[], object], scale: Scale) -> float:
    product()
    scale.finish()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < _SUSTAINED_SECONDS * (scale.device.type == "cuda"):
        for _ in range(100):
            product()
        scale.finish()
        calls += 100
    return (time.perf_counter() - start) / calls


def _in_16_bits(x: Tensor, weight: Tensor, d_out: Tensor) -> list[Callable[[], object]]:
    total = torch.zeros_like(weight, dtype=torch.float32)
    return [partial(F.linear, x, weight), partial(torch.mm, d_out, weight), partial(add_product, total, d_out.T, x)]


def _in_fp8(x: Tensor, weight: Tensor, d_out: Tensor) -> list[Callable[[], object]]:
    """Without the casts."""
    copies = [cast(one, Operand.new(kind, x.device)) for one, kind in ((x, E4M3), (weight, E4M3), (d_out, E5M2))]
    (x, weight, d_out), scale = (copy.rows for copy in copies), copies[0].scale
    factors = [(x, weight), (d_out, weight.T.contiguous()), (transpose(d_out), transpose(x))]
    return [
        partial(multiply, left, scale, right, scale, torch.bfloat16, sums_fast=not number)
        for number, (left, right) in enumerate(factors)
    ]


@torch.no_grad()
def products(scale: Scale, figures: Figures) -> None:
    """A layer's four products, each forward, for its input's gradient, and for its weight's."""
    hidden, wide = scale.config.hidden, scale.config.intermediate
    shapes = [(hidden, 3 * hidden), (hidden, hidden), (hidden, scale.config.mlp_up_width), (wide, hidden)]
    for suffix, passes in ({"": _in_16_bits} | ({" in FP8": _in_fp8} if scale.fp8_arguments else {})).items():
        flops = seconds = 0.0
        for inputs, outputs in shapes:
            x, d_out = _random(scale, scale.tokens, inputs), _random(scale, scale.tokens, outputs)
            for name, product in zip(_PASSES, passes(x, _random(scale, outputs, inputs), d_out), strict=True):
                own_flops, own_seconds = 2 * scale.tokens * inputs * outputs, _sustained_seconds(product, scale)
                figures.record(f"TFLOP/s{suffix}, {inputs} to {outputs}, {name}", own_flops / own_seconds / 1e12)
                flops, seconds = flops + own_flops, seconds + own_seconds
        figures.record(f"tflops{suffix}", flops / seconds / 1e12)
