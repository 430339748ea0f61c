"""A run's kernels and micro-batch size for each phase: as it chose before, as the cache has them, or tuned now."""

import logging
import time
from dataclasses import dataclass

from bertforge.kernels.selection.self_check import OPERATIONS
from bertforge.kernels.sets import Kernels
from bertforge.train import hardware
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.tuning.record import OUT_OF_TIME, Tuning, cache_file, read_cached, write_cached
from bertforge.train.tuning.tuner import Job, Tuner

log = logging.getLogger(__name__)

SECONDS = 60.0  # for all phases together


@dataclass(frozen=True)
class Choice:
    kernels: Kernels
    micro_batch_tokens: int
    tuning: Tuning | None = None


def is_tuned(setting: str, ranks: Ranks) -> bool:
    return ranks.device.type == "cuda" if setting == "auto" else setting == "true"


def _find_or_tune(tuner: Tuner, stored: list[Tuning], seconds: float, ranks: Ranks) -> tuple[Tuning, str]:
    """(the tuning, where it is from). Rank 0 alone has `stored`, and reads the cache."""
    names = {operation: [one.name for one in own] for operation, own in tuner.candidates.items()}
    cache = cache_file([tuner.conditions, hardware.versions(), names])
    earlier = {}
    if ranks.is_rank_zero:
        earlier["as in tuning.json"] = next((one for one in stored if one.conditions == tuner.conditions), None)
        earlier[f"as cached in {cache}"] = read_cached(cache)
    for origin, tuning in ranks.broadcast(earlier).items():
        if tuning and not (objection := tuner.objection(tuning)):
            return tuning, origin
        if tuning:
            log.warning("the kernels cannot be chosen %s: %s", origin, objection)

    log.info("tuning for length %d, for up to %.0f s", tuner.conditions["seq_len"], seconds)
    tuning = ranks.broadcast(tuner.tune(seconds))
    for operation, trials in tuning.trials.items():
        for trial in trials:
            if trial.problem not in (None, OUT_OF_TIME):
                log.warning("tuning dropped %s %s: %s", OPERATIONS.get(operation, operation), trial.name, trial.problem)
    # If time ran out, the next run gets further, as Triton keeps what it has compiled.
    if ranks.is_rank_zero and tuning.is_complete:
        write_cached(cache, tuning)
    return tuning, f"tuned in {tuning.seconds:.0f} s" + ("" if tuning.is_complete else ", with some candidates untried")


def choose(jobs: list[Job], untuned: Kernels, tune: bool, stored: list[Tuning], ranks: Ranks) -> list[Choice]:
    """A job is a phase. `stored` are the run's earlier tunings, which only rank 0 needs to have."""
    if not tune:
        return [Choice(untuned, job.untuned_size(job.compute, ranks)) for job in jobs]
    choices, deadline = [], time.monotonic() + SECONDS
    for done, job in enumerate(jobs):
        seconds = max(0.0, deadline - time.monotonic()) / (len(jobs) - done)
        tuner = Tuner(job, untuned, ranks)
        tuning, origin = _find_or_tune(tuner, stored, seconds, ranks)
        log.info("length %d, %s: %s", job.loss.seq_len, origin, tuning.summary())
        choices.append(Choice(tuner.kernels(tuning.kernels), tuning.micro_batch_tokens, tuning))
    return choices
