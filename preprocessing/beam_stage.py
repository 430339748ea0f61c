"""Running one stage of a job on Beam.

Beam only schedules small work items. Bulk data goes from stage to stage in Arrow files, because the local runner holds
its shuffle in memory, and each item leaves its small result in a file, because not every runner has metrics.
"""

import logging
import os
import pickle
import shlex
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.environments import SubprocessSDKEnvironment
from tqdm import tqdm

from bertforge.files.errors import UserError
from bertforge.files.processes import PARENT_VARIABLE

Item = TypeVar("Item")
Result = TypeVar("Result")


def _run_item(numbered: tuple[int, Iterable[Any]], work: Callable[[Any], Any], folder: Path) -> None:
    index, (item,) = numbered
    failures = folder / "failed"
    # Items before a failed one still run, so that the fault reported is always the corpus's first.
    if any(int(failure.name) < index for failure in failures.iterdir()):
        return
    try:
        result, target = work(item), folder / "done" / str(index)
    except (UserError, OSError) as error:
        result, target = error, failures / str(index)
    target.write_bytes(pickle.dumps(result))


def _local_runner(workers: int) -> FnApiRunner:
    """Named outright, as Beam's default runner first tries to download a binary."""
    if workers == 1:
        return FnApiRunner()
    # Beam's own command for a worker is unquoted, and imports from the current folder.
    variables = f"{PARENT_VARIABLE}={os.getpid()} TOKENIZERS_PARALLELISM=false OMP_NUM_THREADS=1"
    command = f"{variables} exec {shlex.quote(sys.executable)} -P -m bertforge.preprocessing.beam_worker"
    return FnApiRunner(default_environment=SubprocessSDKEnvironment.from_command_string(command))


@contextmanager
def _progress(name: str, total: int, done: Path) -> Iterator[None]:
    finished = threading.Event()

    def watch() -> None:
        with tqdm(desc=name, total=total, unit="part", delay=2, mininterval=1 if sys.stderr.isatty() else 30) as bar:
            while not finished.wait(1):
                bar.update(len(os.listdir(done)) - bar.n)
            bar.update(len(os.listdir(done)) - bar.n)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def run_stage(
    name: str, work: Callable[[Item], Result], items: Sequence[Item], workers: int, scratch: Path
) -> list[Result]:
    """`work(item)` for every item, in the items' order."""
    folder = scratch / name
    for outcome in ("done", "failed"):
        (folder / outcome).mkdir(parents=True)
    workers = min(workers, len(items))
    logging.getLogger("apache_beam").setLevel(logging.ERROR)
    options = PipelineOptions([], direct_num_workers=workers)
    with _progress(name, len(items), folder / "done"), beam.Pipeline(_local_runner(workers), options) as pipeline:
        # The runner deals keys out in turn, which is more even than Reshuffle's random ones.
        dealt = pipeline | beam.Create(list(enumerate(items)), reshuffle=False) | beam.GroupByKey()
        dealt | name >> beam.Map(_run_item, work, folder)
    if failures := sorted((folder / "failed").iterdir(), key=lambda path: int(path.name)):
        raise pickle.loads(failures[0].read_bytes())
    return [pickle.loads((folder / "done" / str(index)).read_bytes()) for index in range(len(items))]
