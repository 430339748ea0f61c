"""Running one stage of a job on Beam.

Beam only schedules small work items. Bulk data goes from stage to stage in Arrow files, because the local runner holds
its shuffle in memory, and each item leaves its small result in a file, because not every runner has metrics.
"""

import logging
import os
import pickle
import queue
import shlex
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import apache_beam as beam
import psutil
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.environments import SubprocessSDKEnvironment
from tqdm import tqdm

from bertforge.files.errors import UserError
from bertforge.files.processes import PARENT_VARIABLE

_WORKER = "bertforge.preprocessing.beam_worker"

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
    command = f"{variables} exec {shlex.quote(sys.executable)} -P -m {_WORKER}"
    return FnApiRunner(default_environment=SubprocessSDKEnvironment.from_command_string(command))


def _run_pipeline(name: str, work: Callable[[Any], Any], items: Sequence[Any], workers: int, folder: Path) -> None:
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL)  # what matters is raised
    with beam.Pipeline(_local_runner(workers), PipelineOptions([], direct_num_workers=workers)) as pipeline:
        # The runner deals keys out in turn, which is more even than Reshuffle's random ones.
        dealt = pipeline | beam.Create(list(enumerate(items)), reshuffle=False) | beam.GroupByKey()
        dealt | name >> beam.Map(_run_item, work, folder)


def _supervise(pipeline: Callable[[], None], bar: tqdm, done: Path) -> None:
    """When a worker process dies, one of Beam's threads raises and the pipeline waits for ever. So it runs aside."""
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run() -> None:
        pipeline()
        outcomes.put(None)

    def note(failure: threading.ExceptHookArgs) -> None:
        if failure.thread is runner:
            outcomes.put(failure.exc_value)
        elif "Worker subprocess exited" in str(failure.exc_value):
            outcomes.put(UserError(f"a worker died ({failure.exc_value}). If memory ran out, lower workers."))

    runner, usual_hook = threading.Thread(target=run, daemon=True), threading.excepthook
    threading.excepthook = note
    runner.start()
    try:
        while outcomes.empty():
            runner.join(0.5)
            bar.update(len(os.listdir(done)) - bar.n)
        if failure := outcomes.get():
            raise failure
    except BaseException:
        for child in psutil.Process().children():  # before the job removes the folder that they write to
            with suppress(psutil.Error):
                if _WORKER in child.cmdline():
                    child.kill()
        raise  # and the hook stays, as Beam's other threads are about to fail too
    threading.excepthook = usual_hook


def run_stage(
    name: str, work: Callable[[Item], Result], items: Sequence[Item], workers: int, scratch: Path
) -> list[Result]:
    """`work(item)` for every item, in the items' order."""
    folder = scratch / name
    for outcome in ("done", "failed"):
        (folder / outcome).mkdir(parents=True)
    with tqdm(desc=name, total=len(items), unit="part", delay=2, mininterval=1 if sys.stderr.isatty() else 30) as bar:
        _supervise(partial(_run_pipeline, name, work, items, min(workers, len(items)), folder), bar, folder / "done")
    if failures := sorted((folder / "failed").iterdir(), key=lambda path: int(path.name)):
        raise pickle.loads(failures[0].read_bytes())
    return [pickle.loads((folder / "done" / str(index)).read_bytes()) for index in range(len(items))]
