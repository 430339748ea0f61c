"""Timing rivals on one device."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.rows import LARGE, MODERN_LARGE, MODERN_TOY, TOY, Rows
from bertforge.files.outputs import write_json
from bertforge.model.config import ModelConfig
from bertforge.model.families.catalogue import family_of

_JOBS = {
    "bert": (TOY, LARGE, "nvidia", 0.15, (128, 512), (4096, 2048)),
    "modernbert": (MODERN_TOY, MODERN_LARGE, "modernbert_large", 0.3, (1024, 8192), (308, 38)),
}


@dataclass(frozen=True)
class Scale:
    """The real benchmark on a GPU, or a toy one on a CPU, whose only use is to keep the code working."""

    device: torch.device
    dtype: torch.dtype
    config: ModelConfig
    recipe: str
    mask_rate: float
    lengths: tuple[int, int]
    batches: tuple[int, int]  # the rows of the recipe's batches that each of 16 GPUs gets
    tokens: int  # token slots in a micro-batch
    repeats: int

    @classmethod
    def of(cls, family: str, toy: bool) -> "Scale":
        toy_config, config, recipe, mask_rate, lengths, batches = _JOBS[family]
        if toy:
            return cls(torch.device("cpu"), torch.float32, toy_config, recipe, mask_rate, (16, 32), (2, 1), 64, 1)
        dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
        gibibytes = torch.cuda.get_device_properties(0).total_memory / 2**30
        tokens = 32768 if gibibytes > 70 else 16384 if gibibytes > 38 else 4096
        return cls(torch.device("cuda"), dtype, config, recipe, mask_rate, lengths, batches, tokens, 10)

    @property
    def fp8_arguments(self) -> list[str] | None:
        """None on a card without FP8. Triton's interpreter rounds it wrongly."""
        if self.device.type == "cpu":
            return ["precision=fp8", "kernels=torch"]
        return ["precision=fp8", "kernels=triton"] if torch.cuda.get_device_capability() >= (8, 9) else None

    def rows(self, count: int, seq_len: int) -> Rows:
        return Rows.random(count, seq_len, self.config.vocab_size, mask_rate=self.mask_rate)

    def micro_batch(self, seq_len: int) -> Rows:
        return self.rows(max(1, self.tokens // seq_len), seq_len)

    def finish(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def model_arguments(self) -> list[str]:
        names = ("family", "layers", "hidden", "heads", "intermediate", *family_of(self.config).keys)
        return [f"model.{name}={getattr(self.config, name)}" for name in names]


class Figures:
    """Written anew with each figure, so that those before a crash or a time-out are kept."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._recorded: dict[str, Any] = {}

    def record(self, title: str, figure: Any) -> None:
        self._recorded[title] = figure
        write_json(self.folder / "figures.json", self._recorded)

    def record_rival(self, title: str, name: str, timing: dict[str, Any]) -> None:
        self.record(title, self._recorded.get(title, {}) | {name: timing})


def measure(work: Callable[[], object], scale: Scale) -> dict[str, float]:
    """Medians after a warm-up: the time of a call, and how much of it the host needed to queue the work."""
    on_gpu = scale.device.type == "cuda"
    for _ in range(3 if on_gpu else 1):
        work()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    queued, whole = [], []
    for _ in range(3 if on_gpu else 1):
        scale.finish()
        start = time.perf_counter()
        work()
        queued.append(time.perf_counter() - start)
        for _ in range(scale.repeats - 1):
            work()
        scale.finish()
        whole.append((time.perf_counter() - start) / scale.repeats)
    figures = {"ms": 1e3 * statistics.median(whole), "host_ms": 1e3 * statistics.median(queued)}
    return figures | ({"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else {})


def attempt(build: Callable[[], Callable[[], object]], scale: Scale) -> dict[str, Any]:
    """A rival that cannot run on this card or this torch is recorded as such, and costs the others nothing."""
    try:
        return measure(build(), scale)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
