"""Dividing a corpus into work items: small files are grouped, and large ones are dealt out in chunks.

An archive can only be read from its start. So threads of the job unpack the large files, a little ahead of the workers,
into chunks that exist until they are done. Plain files take the same way, as that costs a hundredth of their work.
"""

import dataclasses
import math
import queue
import threading
import time
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from bertforge.files import stores
from bertforge.files.processes import usable_cores
from bertforge.files.stores import Location
from bertforge.preprocessing.corpus.sources import Corpus, CorpusFile
from bertforge.preprocessing.pickles import Stored
from bertforge.preprocessing.readers.formats import cut_file
from bertforge.preprocessing.readers.sections import Section

SMALLEST_ITEM, LARGEST_ITEM = 1 << 20, 1 << 25  # bytes of text
_LARGEST_WHOLE_FILE = 1 << 33  # above a crawl's files, which must not all pass through the job's one process
_ITEMS_AHEAD = 8  # for each worker
_SECONDS_TO_FILL_A_WAVE = 5
CHUNKS = "text"
Key = tuple[int, ...]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Task(Generic[Item]):
    key: Key  # orders a stage's tasks, and is the same when the job resumes
    size: int  # bytes, for progress
    item: Item


@dataclass(frozen=True)
class WorkItem:
    """Files of one source that follow each other, or a chunk of one file."""

    files: list[CorpusFile]
    scratch: Location
    chunk: int = 0
    text: Stored[list[Section]] | None = None  # the chunk's

    @property
    def name(self) -> str:
        return f"{self.files[0].index}-{self.chunk}"

    def sections(self) -> Iterator[tuple[CorpusFile, Section]]:
        if self.text:
            yield from ((self.files[0], section) for section in self.text.read())
            return
        for file in self.files:
            yield from ((file, section) for section in _sections(file, self.scratch))


def _sections(file: CorpusFile, scratch: Location) -> Iterator[Section]:
    size = 0
    for section in cut_file(file.path, dataclasses.replace(file.options, scratch=scratch)):
        yield section
        if file.most_text is not None and (size := size + section.size) >= file.most_text:
            return


@dataclass(frozen=True)
class Cutter:
    """Cuts large files into chunks, in scratch."""

    item_size: int
    scratch: Location

    def _chunks(self, file: CorpusFile) -> Iterator[tuple[int, list[Section]]]:
        """(the stored bytes that it covers, its sections)"""
        held: list[Section] = []
        size = position = 0
        for section in _sections(file, self.scratch):
            if held and size + section.size // 2 > self.item_size:
                reached = max(position, held[-1].position)
                yield reached - position, held
                held, size, position = [], 0, reached
            held.append(section)
            size += section.size
        yield file.size - position, held

    def tasks(
        self, file: CorpusFile, done: Container[Key], stop: threading.Event | None = None
    ) -> Iterator[Task[WorkItem]]:
        stores.make_folder(self.scratch / CHUNKS)
        for number, (size, sections) in enumerate(self._chunks(file)):
            if stop and stop.is_set():
                return
            if (file.index, number) not in done:
                text = Stored.write(sections, self.scratch / CHUNKS, f"{file.index}-{number}")
                yield Task((file.index, number), size, WorkItem([file], self.scratch, number, text))


class WorkPlanner:
    def __init__(self, corpus: Corpus, workers: int, scratch: Location) -> None:
        total = corpus.text_size()
        count = workers * max(math.ceil(total / LARGEST_ITEM / workers), 2)
        item_size = max(math.ceil(total / count), min(SMALLEST_ITEM, LARGEST_ITEM))
        largest_whole = max(1.5 * item_size, min(total / (_ITEMS_AHEAD * workers), _LARGEST_WHOLE_FILE))
        self._workers, self.cutter = workers, Cutter(item_size, scratch)
        self.large = [file for file in corpus.files if file.text_size > largest_whole]
        groups: dict[tuple[int, int, int], list[CorpusFile]] = {}
        before = large_before = 0
        for file in corpus.files:
            if file.text_size > largest_whole:
                large_before += 1
            elif file.size:
                number = (before + file.text_size // 2) // item_size
                groups.setdefault((number, file.source, large_before), []).append(file)
                before += file.text_size
        self.small = [
            Task((files[0].index, 0), sum(file.size for file in files), WorkItem(files, scratch))
            for files in groups.values()
        ]

    def _unpack(self, file: CorpusFile, done: Container[Key], ready: queue.Queue, stop: threading.Event) -> None:
        for task in self.cutter.tasks(file, done, stop):
            while not stop.is_set():
                with suppress(queue.Full):
                    ready.put(task, timeout=0.1)
                    break

    def waves(self, done: Container[Key]) -> Iterator[list[Task[WorkItem]]]:
        """Tasks to run together. A wave must be finished when the next is asked for."""
        most = _ITEMS_AHEAD * self._workers
        ready: queue.Queue[Task[WorkItem]] = queue.Queue(most)
        stop, wave = threading.Event(), [task for task in self.small if task.key not in done]
        pool = ThreadPoolExecutor(min(usable_cores(), self._workers, 8))
        try:
            unpacking = [pool.submit(self._unpack, file, done, ready, stop) for file in self.large]
            while True:
                # A wave takes seconds to start, so it waits a little for more, and then for an even share each.
                deadline, chunks = time.monotonic() + _SECONDS_TO_FILL_A_WAVE, 0
                while not (ended := all(one.done() for one in unpacking) and ready.empty()):
                    is_even = len(wave) >= self._workers and not chunks % self._workers
                    if is_even and (chunks >= most or (time.monotonic() > deadline and ready.qsize() < self._workers)):
                        break
                    with suppress(queue.Empty):
                        wave.append(ready.get(timeout=0.05))
                        chunks += 1
                for one in unpacking:
                    if one.done():
                        one.result()
                yield sorted(wave, key=lambda task: task.key)
                stores.remove(*(task.item.text.path for task in wave if task.item.text))
                if ended:
                    return
                wave = []
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
