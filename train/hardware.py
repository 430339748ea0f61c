"""Fitting a run to its device: the precision, the micro-batch's size, and the peak FLOP/s that MFU is a share of."""

import ctypes
import dataclasses
import gc
import importlib.metadata
import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from bertforge.files.errors import UserError
from bertforge.kernels.relations import MOST_SCORES
from bertforge.model.config import ModelConfig
from bertforge.model.hf_names import count_parameters
from bertforge.train.distributed.ranks import Ranks

# Matrix products are at full speed well before these sizes.
MAX_TOKENS = {"cuda": 32768, "cpu": 4096}
_USABLE_MEMORY = 0.75  # the rest is for the CUDA context, communication buffers and fragmentation


@dataclass(frozen=True)
class Card:
    name: str
    tflops: float  # of 16-bit products with fp32 sums, without sparsity
    memory_gbs: float
    memory_gib: float
    link_gbs: float | None = None  # what a collective is assumed to get from NVLink, if the card has it


# From NVIDIA's data sheets, by the value of `gpu`.
CARDS = {
    "b200": Card("B200", 2250, 8000, 180, 600),
    "h200": Card("H200 SXM", 989, 4800, 141, 300),
    "h200-nvl": Card("H200 NVL", 835, 4800, 141),
    "h100": Card("H100 SXM", 989, 3350, 80, 300),
    "h100-nvl": Card("H100 NVL", 835, 3900, 94),
    "h100-pcie": Card("H100 PCIe", 756, 2000, 80),
    "a100": Card("A100 SXM 80 GB", 312, 2039, 80, 200),
    "a100-40gb": Card("A100 SXM 40 GB", 312, 1555, 40, 200),
    "v100": Card("V100 SXM2 32 GB", 125, 900, 32, 100),
    "l40s": Card("L40S", 362, 864, 48),
    "l4": Card("L4", 121, 300, 24),
    "a40": Card("A40", 150, 696, 48),
    "a10": Card("A10", 125, 600, 24),
    "t4": Card("T4", 65, 300, 16),
    "rtx5090": Card("RTX 5090", 210, 1792, 32),
    "rtx4090": Card("RTX 4090", 165, 1008, 24),
}
# Those that a device's name tells apart from slower cards. The first that matches counts.
_KNOWN_BY_NAME = ("h100-pcie", "h100-nvl", "h200-nvl", "h100", "h200", "a100", "b200", "l40s")
_WITHOUT_FP8 = ("a100", "a100-40gb", "v100", "a40", "a10", "t4")


def card_called(name: str) -> Card | None:
    """As a user would write it: H100, rtx-4090, "A100 80GB"."""
    letters = re.sub(r"nvidia|geforce|tesla|sxm\d?\b|80gb|[\W_]", "", name.lower())
    return next((card for key, card in CARDS.items() if key.replace("-", "") == letters), None)


def card_in(device_name: str) -> Card | None:
    words = re.sub(r"\W+", " ", f" {device_name.lower()} ")
    return next((CARDS[key] for key in _KNOWN_BY_NAME if f" {key.replace('-', ' ')} " in words), None)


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


def _lacks_fp8(card_name: str) -> UserError:
    return UserError(
        f"precision=fp8 needs a card with FP8 tensor cores, such as an H100, L40S or RTX 4090, and the {card_name} "
        "has none. Leave precision out."
    )


def require_fp8(card: Card) -> None:
    if card in [CARDS[key] for key in _WITHOUT_FP8]:
        raise _lacks_fp8(card.name)


def choose_precision(choice: str, device: torch.device) -> str:
    if device.type == "cpu":
        return "fp32" if choice == "auto" else choice
    # Not `is_bf16_supported()`, which is also true of cards that only emulate it, slowly.
    has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if choice == "bf16" and not has_bf16:
        raise UserError(f"precision=bf16 needs an A100 or later, not a {torch.cuda.get_device_name(device)}. Use fp16.")
    if choice == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
        raise _lacks_fp8(torch.cuda.get_device_name(device))
    best = "bf16" if has_bf16 else "fp16"
    return best if choice == "auto" else choice


@dataclass(frozen=True)
class ComputeSetup:
    """How a step is computed, as far as its memory depends on it."""

    device: str
    dtype: torch.dtype
    kernels: str
    recompute: bool
    fp8: bool = False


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


def _activations(config: ModelConfig, seq_len: int, mask_rate: float, compute: ComputeSetup) -> float:
    """How many numbers one model holds for a token."""
    per_layer = 8 * config.hidden + config.mlp_up_width + config.intermediate
    if compute.kernels == "torch":
        per_layer += 5 * config.hidden  # dropout masks, and attention's padded copies
        if compute.device == "cpu":  # there, the scores are stored too: in a local layer, for three blocks of keys
            keys = [min(seq_len, 3 * max(window or seq_len, 16)) for window in config.windows] or [seq_len]
            per_layer += 3 * config.heads * sum(keys) // len(keys)
    saved = config.layers * config.layer_input_width + per_layer if compute.recompute else config.layers * per_layer
    # One layer's worth again for the gradients in flight, and the logits with theirs.
    return saved + per_layer + 2 * mask_rate * config.vocab_size


def activation_bytes(config: ModelConfig, seq_len: int, mask_rate: float, compute: ComputeSetup) -> float:
    """An estimate of the memory that a token of a micro-batch takes."""
    numbers, in_fp32 = _activations(config, seq_len, mask_rate, compute), 0.0
    if config.generator:
        numbers += _activations(config.generator_config, seq_len, 0, compute)
        in_fp32 = 2 * mask_rate * config.vocab_size  # the logits again, while they are sampled
    if config.teacher:  # it keeps nothing for a backward pass
        numbers += _activations(dataclasses.replace(config.teacher.config, layers=0), seq_len, 0, compute)
        in_fp32 = 3 * 3 * config.hidden  # the relations' gradient, and its copies
    return numbers * compute.dtype.itemsize + 4 * in_fp32


def state_bytes(config: ModelConfig, compute: ComputeSetup, ranks: int) -> float:
    """Weights, gradients and their fp32 sums; and shared among the ranks, fp32 weights, two moments and an update."""
    fp8_copies = 2 if compute.fp8 else 0  # both ways round
    return count_parameters(config) * (2 * compute.dtype.itemsize + fp8_copies + 4 + 16 / ranks)


def teacher_bytes(config: ModelConfig, compute: ComputeSetup) -> float:
    """Its weights, and the five fp32 matrices of the relations that are compared at a time."""
    if not config.teacher:
        return 0
    return count_parameters(config.teacher.config) * compute.dtype.itemsize + 20 * MOST_SCORES[compute.device]


def memory_of(ranks: Ranks) -> int:
    """A rank's, in bytes."""
    if ranks.device.type == "cuda":
        return torch.cuda.get_device_properties(ranks.device).total_memory
    return psutil.virtual_memory().total // ranks.local_size


def tokens_within(
    memory: float, config: ModelConfig, seq_len: int, mask_rate: float, compute: ComputeSetup, ranks: int
) -> int:
    per_token = activation_bytes(config, seq_len, mask_rate, compute)
    taken = state_bytes(config, compute, ranks) + teacher_bytes(config, compute)
    fitting = int((_USABLE_MEMORY * memory - taken) / per_token) // 512 * 512
    return max(seq_len, fitting)


def fitting_tokens(config: ModelConfig, seq_len: int, mask_rate: float, compute: ComputeSetup, ranks: Ranks) -> int:
    """From the device's whole memory rather than what is free, so that a resume divides its batches the same way."""
    own = tokens_within(memory_of(ranks), config, seq_len, mask_rate, compute, ranks.size)
    tokens = torch.tensor(own, device=ranks.device)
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


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's figure for a known card, else the best speed of a large matrix product here."""
    if device.type == "cuda" and dtype.itemsize == 2 and (card := card_in(torch.cuda.get_device_name(device))):
        return card.tflops
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e12
