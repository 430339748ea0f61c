"""The Beam transform at the heart of every stage.

Beam moves only small orders. Bulk data goes from stage to stage in Arrow files, because a local runner holds its
shuffle in memory, and each task leaves its small result in a journal, because not every runner has metrics.
"""

import pickle
from collections.abc import Iterator

import apache_beam as beam

from bertforge.preprocessing.corpus.work_items import Key, Task
from bertforge.preprocessing.execution import local_workers
from bertforge.preprocessing.execution.tasks import Work, run_task

NO_TASK = b""  # an order that gives the key ()


def order_for(work: Work, task: Task) -> bytes:
    """Pickled here, so that no runner's coders need know our classes."""
    return pickle.dumps((work, task))


class _RunTask(beam.DoFn):
    def __init__(self, workers_id: int | None) -> None:
        self._workers_id = workers_id

    def process(self, order: bytes) -> Iterator[Key]:
        if order == NO_TASK:
            yield ()
            return
        work, task = pickle.loads(order)
        if self._workers_id is None:
            run_task(work, task)
        elif workers := local_workers.running.get(self._workers_id):  # or the job is ending
            workers.run(order)
        yield task.key


class RunTasks(beam.PTransform):
    """From orders to the keys of their tasks, once those have ended. `workers` are the local runner's."""

    def __init__(self, workers: local_workers.LocalWorkers | None = None) -> None:
        super().__init__()
        self._workers_id = id(workers) if workers else None

    def expand(self, orders: beam.PCollection) -> beam.PCollection:
        return orders | "Run" >> beam.ParDo(_RunTask(self._workers_id))
