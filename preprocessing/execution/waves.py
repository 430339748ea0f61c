"""Running a stage as the commands do: its tasks in waves, each a Beam pipeline, with a progress bar."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from tqdm import tqdm

from bertforge.files import stores
from bertforge.files.progress import progress_bar
from bertforge.preprocessing.execution.journal import Journal
from bertforge.preprocessing.execution.plans import Plan
from bertforge.preprocessing.execution.run_tasks import order_for
from bertforge.preprocessing.execution.runners import Runner
from bertforge.preprocessing.pickles import Stored

log = logging.getLogger(__name__)


@contextmanager
def _showing_progress(journal: Journal, bar: tqdm) -> Iterator[None]:
    done, seconds = threading.Event(), 10 if stores.is_remote(journal.folder) else 1  # listings are paid for

    def repeat() -> None:
        while not done.wait(seconds):
            journal.refresh()
            bar.update(journal.size - bar.n)

    with ThreadPoolExecutor(1) as aside:
        repeating = aside.submit(repeat)
        try:
            yield
        finally:
            done.set()
    repeating.result()


def run_stage(runner: Runner, journal: Journal, make_plan: Callable[[], Plan]) -> None:
    """Runs those of the plan's tasks that the journal lacks."""
    name = journal.folder.name
    journal.begin()
    if journal.results:
        log.info("%s: resuming after %d finished parts", name, len(journal.results))
    if journal.is_complete():
        return
    plan = make_plan()
    work = Stored.write(plan.work, journal.folder, "work")
    bar = progress_bar(
        desc=name, total=plan.size, initial=journal.size, delay=2, unit="B", unit_scale=True, smoothing=0
    )
    with bar, closing(plan.waves(frozenset(journal.results))) as waves:
        for tasks in filter(None, waves):
            # The runner gets the main thread: Flink's, Spark's and Prism's set a signal handler, which no other may do.
            with _showing_progress(journal, bar):
                runner(name, [order_for(work, task) for task in tasks])
            journal.wait_for(task.key for task in tasks)
            bar.update(journal.size - bar.n)
    journal.mark_complete()
