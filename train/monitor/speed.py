"""How fast training goes, and where its time goes."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from bertforge.model.config import ModelConfig
from bertforge.train.data.order import RankBatch
from bertforge.train.flops import training_flops

log = logging.getLogger(__name__)

_STEPS_BEFORE_TRACE = 2  # the first ones compile and allocate


class SpeedMeter:
    """Times a phase: its steps with their wait for data, and the clock, which runs on through saves and validation."""

    def __init__(self, config: ModelConfig, peak_flops: float, steps_left: float) -> None:
        """`steps_left` counts the later phases too, as so many of this one's steps."""
        self._config, self._peak_flops = config, peak_flops
        self._started = self._tokens = self._flops = self._seconds = self._waited = 0.0
        self._all_tokens, self._all_seconds, self._clock_started = 0, 0.0, time.perf_counter()
        self._steps_taken, self._steps_at_start = 0, steps_left
        self._all_waited = 0.0

    def timed(self, batches: Iterable[RankBatch]) -> Iterator[RankBatch]:
        self._started = time.perf_counter()
        for batch in batches:
            waited = time.perf_counter() - self._started
            self._waited += waited
            self._all_waited += waited
            yield batch
            self._started = time.perf_counter()

    def count_step(self, lengths: np.ndarray, masked: int) -> None:
        seconds, tokens = time.perf_counter() - self._started, int(lengths.sum())
        self._seconds += seconds
        self._all_seconds += seconds
        self._tokens += tokens
        self._all_tokens += tokens
        self._steps_taken += 1
        self._flops += training_flops(self._config, lengths, masked)

    def _on_the_clock(self) -> float:
        return self._all_tokens / (time.perf_counter() - self._clock_started)

    @property
    def hours_left(self) -> float:
        """On the clock, at the pace so far."""
        for_a_step = (time.perf_counter() - self._clock_started) / self._steps_taken
        return (self._steps_at_start - self._steps_taken) * for_a_step / 3600

    def report(self) -> dict[str, float]:
        """Since the last report; but on the clock since the start, as most reports see no save or validation."""
        rates = {
            "tokens_per_second": self._tokens / self._seconds,
            "clock_tokens_per_second": self._on_the_clock(),
            "mfu": self._flops / self._seconds / self._peak_flops,
            "data_wait": self._waited / self._seconds,
        }
        self._tokens = self._flops = self._seconds = self._waited = 0.0
        return rates

    def summary(self) -> str:
        in_steps = self._all_tokens / self._all_seconds
        wait = f"{self._all_waited:,.1f} s ({self._all_waited / self._all_seconds:.1%}) waiting for data"
        return f"{in_steps:,.0f} tokens/s in the steps, and {self._on_the_clock():,.0f} on the clock; {wait}"


@contextmanager
def tracing(steps: int, path: Path) -> Iterator[torch.profiler.profile | None]:
    """A profiler whose `step()` is to be called after every step, or None if no steps are to be traced."""
    if not steps:
        yield None
        return

    def write(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(path))
        log.info("wrote a trace to %s; Perfetto or chrome://tracing opens it", path)

    schedule = torch.profiler.schedule(wait=0, warmup=_STEPS_BEFORE_TRACE, active=steps, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler
