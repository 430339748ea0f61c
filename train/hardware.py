"""Fitting a run to its device: the precision, the micro-batch's size, and the peak FLOP/s that MFU is a share of."""

import ctypes
import gc
import importlib.metadata
import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from bertforge.files.errors import UserError
from bertforge.model.config import BertConfig
from bertforge.model.hf_names import count_parameters
from bertforge.train.distributed.ranks import Ranks

# Matrix products are at full speed well before these sizes.
MAX_TOKENS = {"cuda": 32768, "cpu": 4096}
_USABLE_MEMORY = 0.75  # the rest is for the CUDA context, communication buffers and fragmentation
# Linear 16-bit TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def versions() -> dict[str, str]:
    """Of what a kernel's speed depends on."""
    packages = {name: version_of(name) for name in ("bertforge", "torch", "triton")}
    return packages | {"cuda": torch.version.cuda or "none"}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    return f"CPU, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"


def choose_precision(choice: str, device: torch.device) -> str:
    if device.type == "cpu":
        return "fp32" if choice == "auto" else choice
    # Not `is_bf16_supported()`, which is also true of cards that only emulate it, slowly.
    has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if choice == "bf16" and not has_bf16:
        raise UserError(f"precision=bf16 needs an A100 or later, not a {torch.cuda.get_device_name(device)}. Use fp16.")
    best = "bf16" if has_bf16 else "fp16"
    return best if choice == "auto" else choice


@dataclass(frozen=True)
class ComputeSetup:
    """How a step is computed, as far as its memory depends on it."""

    device: str
    dtype: torch.dtype
    kernels: str
    recompute: bool


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so on a CPU every step would fault its tensors in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def activation_bytes(config: BertConfig, seq_len: int, mask_rate: float, compute: ComputeSetup) -> float:
    """An estimate of the memory that a token of a micro-batch takes."""
    per_layer = 8 * config.hidden + 2 * config.intermediate
    if compute.kernels == "torch":
        per_layer += 5 * config.hidden  # dropout masks, and attention's padded copies
        per_layer += 3 * config.heads * seq_len if compute.device == "cpu" else 0  # there, the scores are stored too
    saved = config.layers * config.hidden + per_layer if compute.recompute else config.layers * per_layer
    # One layer's worth again for the gradients in flight, and the logits with theirs.
    return (saved + per_layer + 2 * mask_rate * config.vocab_size) * compute.dtype.itemsize


def state_bytes(config: BertConfig, compute: ComputeSetup, ranks: int) -> float:
    """Weights, gradients and their fp32 sums; and shared among the ranks, fp32 weights, two moments and an update."""
    return count_parameters(config) * (2 * compute.dtype.itemsize + 4 + 16 / ranks)


def fitting_tokens(config: BertConfig, seq_len: int, mask_rate: float, compute: ComputeSetup, ranks: Ranks) -> int:
    """From the device's whole memory rather than what is free, so that a resume divides its batches the same way."""
    device = ranks.device
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total // ranks.local_size
    state = state_bytes(config, compute, ranks.size)
    per_token = activation_bytes(config, seq_len, mask_rate, compute)
    fitting = int((_USABLE_MEMORY * memory - state) / per_token) // 512 * 512
    tokens = torch.tensor(max(seq_len, fitting), device=device)
    torch.distributed.all_reduce(tokens, torch.distributed.ReduceOp.MIN)
    return int(tokens)


@contextmanager
def explaining_out_of_memory(max_tokens: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # A CPU's allocator, and cuBLAS's, raise plain RuntimeErrors.
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory|ALLOC_FAILED", str(error)):
            raise
        raise UserError(
            f"a micro-batch of {max_tokens} tokens does not fit in memory. Lower micro_batch_tokens, or set "
            "activation_checkpointing=true. Neither changes the batch, and the same out then resumes."
        ) from None


def training_flops(config: BertConfig, lengths: np.ndarray, masked: int) -> float:
    """Of the matrix products and attention, forward and backward. Padding, recomputation and skipped rows count nil."""
    tokens = int(lengths.sum())
    read = len(lengths) + masked if config.head.is_pooled else tokens
    before_attention, after_attention = 3 * config.hidden**2, (config.hidden + 2 * config.intermediate) * config.hidden
    layers = before_attention * config.layers * tokens + after_attention * ((config.layers - 1) * tokens + read)
    head = (config.hidden + config.vocab_size) * config.hidden * masked
    return 6.0 * (layers + head) + 12.0 * config.layers * config.hidden * int(lengths @ lengths)


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's figure for a known card, else the best speed of a large matrix product here."""
    if device.type == "cuda" and dtype.itemsize == 2:
        for name, peak in _PEAK_TFLOPS.items():
            if f"{name} " in torch.cuda.get_device_name(device).replace("-", " ") + " ":
                return peak
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e12
