"""Dividing a corpus into work items: small files are grouped, and large ones are dealt out in chunks.

An archive can only be read from its start. So threads of the job unpack the large files, a little ahead of the workers,
into chunks that exist until they are done. Plain files take the same way, as that costs a hundredth of their work.
"""

import dataclasses
import math
import pickle
import queue
import threading
import time
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from bertforge.files.processes import usable_cores
from bertforge.preprocessing.corpus.sources import Corpus, CorpusFile
from bertforge.preprocessing.readers.formats import cut_file
from bertforge.preprocessing.readers.sections import Section

SMALLEST_ITEM, LARGEST_ITEM = 1 << 20, 1 << 25  # bytes of text
_LARGEST_WHOLE_FILE = 1 << 30
_ITEMS_AHEAD = 8  # for each worker
_SECONDS_TO_FILL_A_WAVE = 5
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
    scratch: Path
    chunk: int | None = None

    @property
    def name(self) -> str:
        return f"{self.files[0].index}-{self.chunk or 0}"

    @property
    def chunk_path(self) -> Path:
        return self.scratch / f"text-{self.name}"

    def sections(self) -> Iterator[tuple[CorpusFile, Section]]:
        if self.chunk is not None:
            yield from ((self.files[0], section) for section in pickle.loads(self.chunk_path.read_bytes()))
            return
        for file in self.files:
            yield from ((file, section) for section in _sections(file, self.scratch))


def _sections(file: CorpusFile, scratch: Path) -> Iterator[Section]:
    size = 0
    for section in cut_file(file.path, dataclasses.replace(file.options, scratch=scratch)):
        yield section
        if file.most_text is not None and (size := size + section.size) >= file.most_text:
            return


class WorkPlanner:
    def __init__(self, corpus: Corpus, workers: int, scratch: Path) -> None:
        total = corpus.text_size()
        count = workers * max(math.ceil(total / LARGEST_ITEM / workers), 2)
        self._item_size = max(math.ceil(total / count), min(SMALLEST_ITEM, LARGEST_ITEM))
        largest_whole = max(1.5 * self._item_size, min(total / (_ITEMS_AHEAD * workers), _LARGEST_WHOLE_FILE))
        self._workers, self._scratch = workers, scratch
        self._large = [file for file in corpus.files if file.text_size > largest_whole]
        groups: dict[tuple[int, int, int], list[CorpusFile]] = {}
        before = large_before = 0
        for file in corpus.files:
            if file.text_size > largest_whole:
                large_before += 1
            elif file.size:
                number = (before + file.text_size // 2) // self._item_size
                groups.setdefault((number, file.source, large_before), []).append(file)
                before += file.text_size
        self._small = [
            Task((files[0].index, 0), sum(file.size for file in files), WorkItem(files, scratch))
            for files in groups.values()
        ]

    def _chunks(self, file: CorpusFile) -> Iterator[tuple[Task[WorkItem], list[Section]]]:
        held: list[Section] = []
        number = size = position = 0
        for section in _sections(file, self._scratch):
            if held and size + section.size // 2 > self._item_size:
                reached = max(position, held[-1].position)
                yield Task((file.index, number), reached - position, WorkItem([file], self._scratch, number)), held
                held, number, size, position = [], number + 1, 0, reached
            held.append(section)
            size += section.size
        yield Task((file.index, number), file.size - position, WorkItem([file], self._scratch, number)), held

    def _unpack(self, file: CorpusFile, done: Container[Key], ready: queue.Queue, stop: threading.Event) -> None:
        for task, sections in self._chunks(file):
            if stop.is_set():
                return
            if task.key not in done:
                task.item.chunk_path.write_bytes(pickle.dumps(sections))
                while not stop.is_set():
                    with suppress(queue.Full):
                        ready.put(task, timeout=0.1)
                        break

    def waves(self, done: Container[Key]) -> Iterator[list[Task[WorkItem]]]:
        """Tasks to run together. A wave must be finished when the next is asked for."""
        most = _ITEMS_AHEAD * self._workers
        ready: queue.Queue[Task[WorkItem]] = queue.Queue(most)
        stop, wave = threading.Event(), [task for task in self._small if task.key not in done]
        pool = ThreadPoolExecutor(min(usable_cores(), self._workers, 8))
        try:
            unpacking = [pool.submit(self._unpack, file, done, ready, stop) for file in self._large]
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
                for task in wave:
                    task.item.chunk_path.unlink(missing_ok=True)
                if ended:
                    return
                wave = []
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
