"""Counts the bytes that a micro-step of BERT-Large or ModernBERT-Large moves and saves, on PyTorch's meta device.

Each operation is charged once for every tensor that it reads or writes; caches are ignored. Meta tensors hold no
values, so code that waited for a result from the device would fail here.

usage: python -m benchmarks.traffic [--quick]

--quick leaves out what has no limit: the peer, and the host's time.
"""

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from benchmarks.compiling import pretend_gpu
from benchmarks.rows import LARGE, MODERN_LARGE, Rows, later_fp8_step, our_loss, peer_model
from bertforge.kernels.linear import GradientSum, attach_sum
from bertforge.kernels.triton_set import TRITON
from bertforge.model.config import ModelConfig
from bertforge.model.pretraining import PretrainingModel

META = torch.device("meta")
_MOVE_NOTHING = ("empty", "new_empty", "detach", "_unsafe_view", "lift_fresh")
_TOKENS = 32768
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "_scaled_mm")
_LOOK_UPS = ("embedding", "index_select", "gather")  # these read only the rows that they write


def _bytes(values: Iterable[Any]) -> int:
    # An expanded tensor is read once.
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in values if torch.is_tensor(x) and x.is_meta)


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved = self.in_attention = self.launches = 0

    def charge(self, name: str, moved: int) -> None:
        self.launches += 1
        if "attention" in name:
            self.in_attention += moved
        elif name not in _PRODUCTS:
            self.moved += moved

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        name, written = operation.overloadpacket.__name__, _bytes(tree_leaves(result))
        if name in _LOOK_UPS:
            self.charge(name, 2 * written)
        elif name.startswith(("nll_loss", "new_zeros")):  # the first reads one value a row, the second none
            self.charge(name, written)
        elif not (operation.is_view or name.startswith(_MOVE_NOTHING)):
            self.charge(name, written + _bytes(tree_leaves((args, kwargs))))
        return result


def _count(model: nn.Module, loss: Callable[[], Tensor], tokens: int) -> dict[str, float]:
    counter, saved = _Counter(), {}

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if "rotary" in kernel.fn.__module__:  # it is given all of qkv, and leaves V alone
            args = (args[0][:, :2], args[1][:, :2], *args[2:])
        counter.charge(kernel.fn.__module__, _bytes(tree_leaves(args)))

    def save(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with patch.object(JITFunction, "run", launch), counter, torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        loss().backward()
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage()._cdata, None)
    kept = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    counts = {"moved_mb": counter.moved, "attention_mb": counter.in_attention, "saved_mb": kept}
    return {name: count / tokens / 1e6 for name, count in counts.items()} | {"launches": counter.launches}


def _flash(q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, **_: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p)[0]


def count_ours(config: ModelConfig, seq_len: int) -> dict[str, float]:
    """Per real token."""
    rows = Rows.random(_TOKENS // seq_len, seq_len, config.vocab_size)
    with META:
        model = PretrainingModel(config, TRITON).bfloat16()
    return _count(model, lambda: our_loss(model, rows, META), len(rows.ids))


def count_fp8(config: ModelConfig, seq_len: int) -> dict[str, float]:
    """What FP8 adds for each real token, in attention too. What its products save in reading is not credited.

    Every micro-batch is charged the weights' casts, as if it were the step's only one.
    """
    rows = Rows.random(_TOKENS // seq_len, seq_len, config.vocab_size)

    def count(is_fp8: bool) -> dict[str, float]:
        with META:
            model = PretrainingModel(config, TRITON).bfloat16()
            for parameter in model.parameters():  # bf16's products add to these themselves, and FP8's cannot
                attach_sum(parameter, GradientSum(torch.zeros(parameter.shape)))
        with later_fp8_step(model, META) if is_fp8 else nullcontext():
            return _count(model, lambda: our_loss(model, rows, META), len(rows.ids))

    bf16, fp8 = count(is_fp8=False), count(is_fp8=True)
    added = {name: fp8[name] - bf16[name] for name in fp8}
    return added | {"moved_mb": added["moved_mb"] + added.pop("attention_mb")}


def count_peer(seq_len: int) -> dict[str, float]:
    """Per token slot, as if its rows needed no padding."""
    rows = Rows.random(_TOKENS // seq_len, seq_len, LARGE.vocab_size)
    with META:
        peer = peer_model(LARGE).bfloat16()
    inputs = rows.padded(META)
    del inputs["attention_mask"]
    # What these two run on a GPU. On the meta device they would fall apart into many small operations.
    with (
        patch.object(F, "scaled_dot_product_attention", _flash),
        patch.object(F, "dropout", lambda x, rate, training, inplace: torch.native_dropout(x, rate, training)[0]),
    ):
        return _count(peer, lambda: peer(**inputs).loss, inputs["input_ids"].numel())


def host_milliseconds() -> float:
    """The host's time for a Large micro-step, up to where the driver would take over: 24 layers of tiny tensors."""
    config = dataclasses.replace(LARGE, vocab_size=64, hidden=16, heads=1, intermediate=16)
    model, rows, seconds = PretrainingModel(config, TRITON), Rows.random(2, 8, 64), []
    for _ in range(8):
        start = time.perf_counter()
        our_loss(model, rows, torch.device("cpu")).backward()
        seconds.append(time.perf_counter() - start)
    return 1e3 * min(seconds)


def main(is_quick: bool) -> None:
    traffic = {
        "BERT-Large": {length: count_ours(LARGE, length) for length in (128, 512)},
        "ModernBERT-Large": {length: count_ours(MODERN_LARGE, length) for length in (1024, 8192)},
    }
    if not is_quick:
        traffic["transformers' BERT-Large"] = {length: count_peer(length) for length in (128, 512)}
    fp8 = {"BERT-Large": {128: count_fp8(LARGE, 128)}, "ModernBERT-Large": {1024: count_fp8(MODERN_LARGE, 1024)}}
    print(json.dumps({"traffic": traffic, "fp8": fp8, "host_ms": None if is_quick else host_milliseconds()}))


if __name__ == "__main__":
    pretend_gpu(90)
    main("--quick" in sys.argv)
