"""Ending a job whose ranks have stopped making progress, and naming the rank that the others wait for.

Each rank posts a heartbeat and its count of progress to the rendezvous store. Only a stalled rank reads the rest.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bertforge.train.distributed.ranks import Ranks
from bertforge.train.distributed.signals import give_up_on_other_ranks

_BEAT_SECONDS = 1.0
_DIAGNOSIS_SECONDS = 15


def _post_beats(ranks: Ranks, done: threading.Event) -> None:
    with suppress(RuntimeError):  # the store has gone with rank 0, which the diagnosis will say
        store, beat = ranks.store.clone(), 0
        while not done.is_set():
            beat += 1
            store.set(f"beat/{ranks.rank}", f"{beat} {ranks.progress} {ranks.host}")
            done.wait(_BEAT_SECONDS)


def _find_culprits(store: Any, size: int) -> str:
    def read_all() -> list[list[str]]:
        names = [f"beat/{rank}" for rank in range(size)]
        return [store.get(name).decode().split() if store.check([name]) else ["0", "0", "?"] for name in names]

    before = read_all()
    time.sleep(3 * _BEAT_SECONDS)
    after = read_all()
    stages = [int(posted[1]) for posted in after]
    silent = [rank for rank in range(size) if after[rank][0] == before[rank][0]]
    behind = [rank for rank in range(size) if stages[rank] == min(stages) < max(stages)]
    names = ", ".join(f"rank {rank} on {after[rank][2]}" for rank in (silent or behind)[:16])
    if silent or behind:
        return f"{names} {'is dead or frozen' if silent else 'hangs, and the others wait for it'}"
    return "every rank is at the same stage, so suspect the network, the file system or a GPU"


def _diagnose(ranks: Ranks) -> str:
    answer = ["rank 0, which holds the rendezvous, is dead or frozen"]

    def ask() -> None:
        with suppress(RuntimeError):
            answer[0] = _find_culprits(ranks.store.clone(), ranks.size)

    asker = threading.Thread(target=ask, daemon=True)  # a frozen store never answers
    asker.start()
    asker.join(_DIAGNOSIS_SECONDS)
    return answer[0]


def _watch(ranks: Ranks, limit: float, done: threading.Event) -> None:
    # Counting turns rather than reading a clock, so that time spent suspended is no hang.
    stages, stalled = -1, 0.0
    patience = limit + (0 if ranks.is_rank_zero else 5 * _BEAT_SECONDS)  # if it can, rank 0 speaks for all
    while not done.wait(_BEAT_SECONDS):
        stalled = stalled + _BEAT_SECONDS if ranks.progress == stages else 0.0
        stages = ranks.progress
        if stalled >= patience:
            cause = _diagnose(ranks)
            if ranks.progress == stages and not done.is_set():
                remedy = "The same command resumes the run; if it was only slow, raise hang_seconds."
                print(f"error: no progress for {limit:.0f} s: {cause}. {remedy}", file=sys.stderr)
                give_up_on_other_ranks()


@contextmanager
def watchdog(ranks: Ranks, limit: float) -> Iterator[None]:
    done = threading.Event()
    beats = threading.Thread(target=_post_beats, args=(ranks, done), daemon=True)
    beats.start()
    threading.Thread(target=_watch, args=(ranks, limit, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        beats.join(_BEAT_SECONDS)  # a thread that is inside the store when Python exits aborts the process
