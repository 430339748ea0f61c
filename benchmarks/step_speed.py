"""A micro-step's forward and backward pass, beside `transformers` on the same rows. Neither side has an optimizer.

Both keep their weights in 16 bits, which is faster for the peer than autocast. It is compiled a layer at a time,
because compiling all 24 as one graph takes minutes.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.kernel_speed import compile_peer
from benchmarks.rows import Rows, our_loss, peer_model
from benchmarks.timing import Scale, attempt
from bertforge.kernels.interface import Kernels
from bertforge.kernels.torch_set import TORCH
from bertforge.kernels.triton_set import TRITON
from bertforge.model.pretraining import BertForPretraining


def _stepper(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad()
        loss().backward()

    return step


def _ours(kernels: Kernels, rows: Rows, scale: Scale) -> Callable[[], None]:
    with scale.device:
        model = BertForPretraining(scale.config, kernels).to(scale.dtype)
    return _stepper(model, lambda: our_loss(model, rows, scale.device))


def _peer(compiled: bool, rows: Rows, scale: Scale) -> Callable[[], None]:
    with scale.device:
        model = peer_model(scale.config).to(scale.dtype)
    for part in (model.bert.embeddings, *model.bert.encoder.layer, model.cls) if compiled else ():
        part.forward = compile_peer(part.forward, scale)
    inputs = rows.padded(scale.device)
    return _stepper(model, lambda: model(**inputs).loss)


def micro_step(scale: Scale) -> dict[str, Any]:
    rivals = {
        "bertforge": partial(_ours, TRITON),
        "bertforge kernels=torch": partial(_ours, TORCH),
        "transformers eager": partial(_peer, False),
        "transformers compiled": partial(_peer, True),
    }
    results: dict[str, Any] = {}
    for seq_len in scale.lengths:
        rows = Rows.random(scale.tokens // seq_len, seq_len, scale.config.vocab_size)
        timings = results[f"micro-step at {seq_len}"] = {}
        for name, build in rivals.items():
            timing = timings[name] = attempt(partial(build, rows, scale), scale)
            if "ms" in timing:
                timing["tokens_per_second"] = len(rows.ids) / timing["ms"] * 1e3
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    return results
