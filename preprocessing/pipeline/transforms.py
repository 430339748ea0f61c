"""The stages of `preprocess` as transforms that follow each other in one pipeline.

Each waits for the stage before it, makes its plan on one worker, and deals the tasks out to all. What passes between
them is only (stage, key) for each task that has ended.
"""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.locks import exclusive
from bertforge.preprocessing.corpus.work_items import Key
from bertforge.preprocessing.execution.plans import Plan
from bertforge.preprocessing.execution.run_tasks import NO_TASK, RunTasks, order_for
from bertforge.preprocessing.execution.runners import worker_count
from bertforge.preprocessing.pickles import Stored
from bertforge.preprocessing.pipeline import collecting, output, steps
from bertforge.preprocessing.pipeline.arguments import RUNNER_KEYS, settings_from
from bertforge.preprocessing.pipeline.documents import as_document, batches_of
from bertforge.preprocessing.pipeline.job import Job, checked_request
from bertforge.preprocessing.settings import PreprocessSettings

_ORDER, _LARGE_FILE = "order", "large file"


def _absolute(given: str, setting: str) -> str:
    return str(stores.canonical(stores.locate(given, setting)))


class ShardJob:
    """Takes the keys of `preprocess`. With no `input` or `sources`, its documents come from the pipeline.

    It checks the keys and `out` at once, and puts what the workers need into scratch.
    """

    def __init__(self, **keys: Any) -> None:
        settings = settings_from(PreprocessSettings, keys, RUNNER_KEYS, runner="beam")
        settings = replace(settings, out=_absolute(settings.out, "out"))
        self.has_files = bool(settings.input or settings.sources)
        if settings.sample_mb and not self.has_files:
            raise UserError("sample_mb samples files, and this job has no input. Sample in the pipeline instead.")
        request = checked_request(settings, self.has_files)
        with exclusive(request.out):
            job = output.open_job(request, worker_count(settings))
        self.stages, self.workers = steps.stages_of(job), job.scratch.workers
        self.stored = Stored.write(job, job.scratch.work, "job")


def _after(stored: Stored[Job], ended: Iterable[tuple[str, Key]]) -> Job:
    """The job, once the stage that `ended` comes from is complete."""
    job, ended = stored.read(), list(ended)
    job.check_out_is_ours()
    for stage in {stage for stage, _ in ended} - {""}:
        job.journal(stage).wait_for(key for _, key in ended if key)
        job.journal(stage).mark_complete()
    return job


def _orders(job: Job, stage: str, plan: Plan) -> Iterator[tuple[str, tuple[str, bytes]]]:
    journal = job.journal(stage)
    work = Stored.write(plan.work, journal.folder, "work")
    for task in plan.tasks:
        if task.key not in journal.results:
            yield str(task.key), (_ORDER, order_for(work, task))
    for file in plan.reading.large if plan.reading else ():
        assert plan.reading
        done = {key for key in journal.results if key[0] == file.index}
        yield str(file.index), (_LARGE_FILE, pickle.dumps((work, plan.reading.cutter, file, done)))


def _plan(ended: Iterable[Any], pickled: bytes, stage: str) -> Iterator[tuple[str, tuple[str, bytes]]]:
    is_collecting = stage == "collect"
    job = _after(pickle.loads(pickled), () if is_collecting else ended)
    job.journal(stage).begin()
    yield "", (_ORDER, NO_TASK)  # so that the next stage starts even if this one has nothing to do
    if is_collecting:
        yield from _orders(job, stage, collecting.plan_collect(job, [pickle.loads(one) for one in set(ended) if one]))
    elif not job.journal(stage).is_complete():
        yield from _orders(job, stage, steps.PLANS[stage](job))


def _cut(entry: tuple[str, bytes]) -> Iterator[tuple[str, tuple[str, bytes]]]:
    kind, content = entry
    if kind == _ORDER:
        yield str(pickle.loads(content)[1].key) if content else "", entry
        return
    work, cutter, file, done = pickle.loads(content)
    yield from ((str(task.key), (_ORDER, order_for(work, task))) for task in cutter.tasks(file, done))


class _WaitForAll(beam.PTransform):
    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        grouped = elements | "OneKey" >> beam.Map(lambda element: (0, element)) | beam.GroupByKey()
        return grouped | "List" >> beam.Map(lambda one: list(one[1]))


class _Deal(beam.PTransform):
    """A value for each key, spread over the workers. Reshuffle would do nothing on Dask."""

    def expand(self, keyed: beam.PCollection) -> beam.PCollection:
        return keyed | beam.GroupByKey() | "First" >> beam.Map(lambda one: next(iter(one[1])))


class _Stage(beam.PTransform):
    def __init__(self, job: ShardJob, stage: str) -> None:
        super().__init__(stage.title())
        self._job, self._stage = pickle.dumps(job.stored), stage

    def expand(self, earlier: beam.PCollection) -> beam.PCollection:
        stage = self._stage
        entries = (
            earlier | "Wait" >> _WaitForAll() | "Plan" >> beam.FlatMap(_plan, self._job, stage) | "Deal" >> _Deal()
        )
        if stage == "tokenize":
            entries = entries | "CutLargeFiles" >> beam.FlatMap(_cut) | "DealChunks" >> _Deal()
        keys = entries | "Orders" >> beam.Map(lambda entry: entry[1]) | RunTasks()
        return keys | "Ended" >> beam.Map(lambda key: (stage, key))


class _OfJob(beam.PTransform):
    def __init__(self, job: ShardJob) -> None:
        super().__init__()
        self._job = job


def _spill(documents: list[Any], pickled: bytes) -> bytes:
    return pickle.dumps(collecting.spill(documents, pickle.loads(pickled)))


class Tokenize(_OfJob):
    """Reads, filters and tokenizes. Apply it to the pipeline, or to the documents if the job has no input."""

    def expand(self, start: Any) -> beam.PCollection:
        job, is_given_documents = self._job, isinstance(start, beam.PCollection)
        if job.has_files == is_given_documents:
            raise UserError(
                "the job has an input, and would ignore these documents. Apply it to the pipeline, or drop the input."
                if job.has_files
                else "the job has no input. Give it one, or apply it to a collection of documents."
            )
        # One for each worker, as Dask's runner keeps the number of partitions that a pipeline starts with.
        lanes = start.pipeline | "Start" >> beam.Create([b"" if is_given_documents else ("", ())] * job.workers)
        if is_given_documents:
            batches = start | "Check" >> beam.Map(as_document) | "Batch" >> batches_of(collecting.SPILLED_AT_ONCE)
            spills = batches | "Spill" >> beam.Map(_spill, pickle.dumps(job.stored.path.parent))
            lanes = (lanes, spills) | beam.Flatten() | _Stage(job, "collect")
        return lanes | _Stage(job, "tokenize")


class FindNearDuplicates(_OfJob):
    """MinHash, whose bands are grouped in files. Does nothing without `dedup="near"`."""

    def expand(self, ended: beam.PCollection) -> beam.PCollection:
        for stage in (stage for stage in self._job.stages if stage in steps.NEAR_STAGES):
            ended = ended | _Stage(self._job, stage)
        return ended


class Scatter(_OfJob):
    """Drops duplicates, holds out validation text, and deals the rows out to random buckets."""

    def expand(self, ended: beam.PCollection) -> beam.PCollection:
        return ended | _Stage(self._job, "scatter")


class Gather(_OfJob):
    """Pairs and masks each bucket's rows, and writes them as a shard."""

    def expand(self, ended: beam.PCollection) -> beam.PCollection:
        return ended | _Stage(self._job, "gather")


def _publish(ended: Iterable[tuple[str, Key]], pickled: bytes) -> str:
    job = _after(pickle.loads(pickled), ended)
    steps.finish(job)
    return str(job.request.out)


class Publish(_OfJob):
    """Writes the report and the manifests, and removes the temporary files. Its one element is `out`."""

    def expand(self, ended: beam.PCollection) -> beam.PCollection:
        return ended | "Wait" >> _WaitForAll() | "Publish" >> beam.Map(_publish, pickle.dumps(self._job.stored))


class Preprocess(_OfJob):
    """All the stages, in their order."""

    def expand(self, start: Any) -> beam.PCollection:
        job = self._job
        return start | Tokenize(job) | FindNearDuplicates(job) | Scatter(job) | Gather(job) | Publish(job)
