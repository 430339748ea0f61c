"""The headline: `pretrain`'s speed as its own metrics give it, loader and optimizer included, and its profile."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity

from benchmarks.synthetic_shards import write_shards
from benchmarks.timing import Figures, Scale
from benchmarks.unsaved_run import no_save, unsaved_run
from bertforge.train import trainer
from bertforge.train.checkpoint.saver import Saver
from bertforge.train.checkpoint.state import TrainingState
from bertforge.train.distributed.placement import Placement
from bertforge.train.distributed.ranks import join_ranks
from bertforge.train.monitor.metrics import JsonLines
from bertforge.train.plan import PREFIXES
from bertforge.train.run_folder import RunFolder
from bertforge.train.trainer import StepResult, train_step

_TOP_KERNELS = 30


def _top_kernels(profile: torch.profiler.profile, on_gpu: bool) -> dict[str, Any]:
    def ms(event: Any) -> float:
        return round((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3, 3)

    events = sorted(profile.key_averages(), key=ms, reverse=True)
    top = [{"name": event.key[:160], "calls": event.count, "ms": ms(event)} for event in events[:_TOP_KERNELS]]
    return {"busy_ms": sum(map(ms, events)), "top": top}


class _RecordedRun(RunFolder):
    """In each phase the first step allocates and the last is profiled, so the rate is the median of those between."""

    def __init__(self, out: str, scale: Scale, steps: int, figures: Figures) -> None:
        super().__init__(out)
        self._scale, self._steps, self._figures, self._step = scale, steps, figures, 0
        self._on_gpu = scale.device.type == "cuda"

    def append_metrics(self, row: dict[str, Any]) -> None:
        JsonLines.append(self.metrics, row)
        for name in ("metrics.jsonl", "events.jsonl", "tuning.json"):
            shutil.copy(self.path / name, self._figures.folder)
        phase = (row["step"] - 1) // self._steps
        if timed := self.metrics.read()[phase * self._steps :][1 : self._steps - 1]:
            medians = {
                key: statistics.median(one[key] for one in timed) for key in ("tokens_per_second", "mfu", "data_wait")
            }
            medians |= {"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if self._on_gpu else {}
            self._figures.record(f"pretrain at {self._scale.lengths[phase]}", {"bertforge": medians})

    def train_step(self, *arguments: Any) -> StepResult:
        self._step += 1
        if self._step % self._steps:
            return train_step(*arguments)
        with torch.profiler.profile(
            activities=[ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU]
        ) as profile:
            result = train_step(*arguments)
            self._scale.finish()
        seq_len = self._scale.lengths[self._step // self._steps - 1]
        self._figures.record(f"profile of a step at {seq_len}", _top_kernels(profile, self._on_gpu))
        return result


def _timed_run(scale: Scale, figures: Figures, phases: int, keys: list[str], save: Callable[..., None]) -> None:
    """On one GPU, with its share of the recipe's batches."""
    steps = 5 if scale.device.type == "cuda" else 3
    with tempfile.TemporaryDirectory() as scratch, join_ranks(Placement(), scale.device.type) as ranks:
        job = [f"data={scratch}/data", f"recipe={scale.recipe}", "tune=true", *scale.model_arguments(), *keys]
        job += ["optimizer.lr=1e-5", "phase2.lr=1e-5"]  # as in the first steps of a warm-up that is thousands long
        for prefix, seq_len, batch in zip(PREFIXES[:phases], scale.lengths, scale.batches, strict=False):
            rows = scale.rows(steps * batch, seq_len)
            write_shards(Path(scratch, "data", str(seq_len)), rows, seq_len, scale.config.vocab_size, scale.mask_rate)
            job += [f"{prefix}steps={steps}", f"{prefix}batch_size={batch}"]
        folder = _RecordedRun(f"{scratch}/run", scale, steps, figures)
        with (
            patch.object(trainer, "train_step", folder.train_step),
            patch.object(folder.metrics, "append", folder.append_metrics),
        ):
            unsaved_run(job, folder, ranks, save)


def pretrain(scale: Scale, figures: Figures) -> None:
    save = Saver.save

    def save_only_the_last(saver: Saver, state: TrainingState, wait: bool) -> None:
        if wait:
            start = time.perf_counter()
            save(saver, state, wait=False)
            scale.finish()
            stopped = time.perf_counter() - start
            saver.join()
            figures.record("save", {"stop_seconds": stopped, "seconds": time.perf_counter() - start})

    _timed_run(scale, figures, 2, ["kernels=triton"], save_only_the_last)


def pretrain_in_fp8(scale: Scale, figures: Figures) -> None:
    """The headline's first phase again."""
    if scale.fp8_arguments:
        _timed_run(scale, figures, 1, scale.fp8_arguments, no_save)
    else:
        figures.record("left out", "this card has no FP8")
