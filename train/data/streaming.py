"""A phase's batches from shards in a store. The seed and the step fix the rows, so they are fetched ahead of need.

Cutting a batch among the ranks takes the lengths of all its rows. From a disk each rank reads them all. Here that would
have every node fetch the whole batch, so each rank reads those of an even share, and the ranks exchange them.
"""

import logging
import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np

from bertforge.files.errors import ResumableError, UserError
from bertforge.kernels.sequences import to_device
from bertforge.preprocessing.shards.remote import FETCHERS, THREAD_NAME, RemoteSplit
from bertforge.train.data.order import RankBatch
from bertforge.train.distributed.ranks import Ranks

log = logging.getLogger(__name__)

# How far a rank fetches ahead, if the cache has room.
_BYTES_AHEAD, _FEWEST_STEPS_AHEAD, _MOST_STEPS_AHEAD = 64 << 20, 3, 512
_SHARE_OF_CACHE = 0.25  # for all of a node's ranks: with more, making room could delete what is still to be used

RowsFrom = Callable[[int, int], np.ndarray]  # (place, count) to the numbers of those rows
Read = Callable[[int, np.ndarray], RankBatch]  # takes a step's place, and the lengths of its whole batch


class StoreFault(ResumableError):
    """Every rank raises it at once and between two steps, so the run can still be saved."""


class ReadAhead:
    """Keeps the next steps' record batches in the cache, and the validation rows. `steps` gives each step's rows."""

    def __init__(self, split: RemoteSplit, validation: RemoteSplit, steps: Iterator[np.ndarray], sharers: int) -> None:
        self._split, self._validation = split, validation
        self._limit = max(split.cache.limit, 1) if split.cache else 1
        self._room = _SHARE_OF_CACHE * self._limit / sharers
        self._since_validation = math.inf  # bytes of training rows
        self._needs = (set(split.batches_of(rows)) for rows in steps)
        self._next, self._last = next(self._needs, None), set[int]()
        self._bytes_by_step, self._has_warned = deque[int](), False
        self._wanted, self._is_closed = queue.SimpleQueue[tuple[RemoteSplit, int] | None](), False
        for _ in range(FETCHERS):  # daemons, so that a run which ends does not wait for a store that is down
            threading.Thread(target=self._fetch, name=THREAD_NAME, daemon=True).start()

    def _fetch(self) -> None:
        while wanted := self._wanted.get():
            split, index = wanted
            with suppress(UserError, OSError):  # the step that needs it tries again, and reports it
                if not self._is_closed:
                    split.prefetch(index)

    def begin_step(self) -> None:
        steps = self._bytes_by_step
        held = sum(steps)
        while self._next is not None and len(steps) < _MOST_STEPS_AHEAD:
            new = self._next - self._last
            size = self._split.bytes_of(new)
            has_enough = held >= _BYTES_AHEAD and len(steps) >= _FEWEST_STEPS_AHEAD
            if steps and (has_enough or held + size > self._room):
                break
            if size > self._room:
                self._warn(size)
            else:
                for index in sorted(new):
                    self._wanted.put((self._split, index))
            steps.append(size)
            held += size
            self._last = self._next
            self._next = next(self._needs, None)
        self._since_validation += steps.popleft()
        if self._since_validation > self._room:
            self._keep_validation()

    def _keep_validation(self) -> None:
        """Marks it as used before the training rows push it out."""
        entries, self._since_validation = self._validation.entries, 0
        if sum(entry.bytes for entry in entries) <= _SHARE_OF_CACHE / 2 * self._limit:
            for index in range(sum(len(entry.batches) for entry in entries)):
                self._wanted.put((self._validation, index))

    def _warn(self, size: int) -> None:
        if not self._has_warned:
            needed = _FEWEST_STEPS_AHEAD * size * self._limit / self._room / 1e9
            log.warning(
                f"the cache has room for {self._limit / 1e9:.2g} GB, which is too little to fetch ahead, so steps may "
                f"wait. Set cache.gb={needed:.2g} or more, and keep twice that free on the cache's disk"
            )
        self._has_warned = True

    def close(self) -> None:
        self._is_closed = True
        for _ in range(FETCHERS):
            self._wanted.put(None)


def _exchanged(job: Future, count: int, ranks: Ranks) -> tuple[RankBatch | None, np.ndarray]:
    """What the reader has made, with every rank's lengths. A rank that has failed says so in the same call."""
    batch, problem = None, None
    try:
        batch, lengths = job.result()
    except (UserError, OSError) as error:
        lengths, problem = np.zeros(count, np.int64), str(error)
    told = np.append(lengths, bool(problem))
    if ranks.size > 1:
        told = ranks.all_reduce(to_device(told, ranks.device)).cpu().numpy()
    if told[-1]:
        raise StoreFault(ranks.first_problem(problem) if ranks.size > 1 else problem)
    return batch, told[:-1]


def streamed_batches(
    split: RemoteSplit, validation: RemoteSplit, rows_from: RowsFrom, read: Read, places: range, ranks: Ranks
) -> Iterator[RankBatch]:
    """Of the steps that begin at `places`. All ranks must take each batch together."""
    count = places.step
    first, last = (count * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    # Ranks get equal numbers of tokens and not of rows, so their cuts lie some way from the even ones.
    margin = math.isqrt(count) + 1
    start, stop = max(first - margin, 0), min(last + margin, count)
    ahead = ReadAhead(split, validation, (rows_from(place + start, stop - start) for place in places), ranks.local_size)

    def work(place: int, lengths: np.ndarray | None) -> tuple[RankBatch | None, np.ndarray]:
        """The batch at `place`, and this rank's share of the next one's lengths."""
        batch, share = None if lengths is None else read(place, lengths), np.zeros(count, np.int64)
        if (following := place + count) in places:
            ahead.begin_step()
            if first < last:
                share[first:last] = split.lengths(rows_from(following + first, last - first))
        return batch, share

    with ThreadPoolExecutor(1) as reader, closing(ahead):
        job = reader.submit(work, places.start - count, None)
        for place in range(places.start, places.stop + count, count):
            batch, lengths = _exchanged(job, count, ranks)
            if place in places:
                job = reader.submit(work, place, lengths)
            if batch:
                yield batch
