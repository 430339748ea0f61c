"""The Beam runners: local processes, a Dask cluster, or any other by its name."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.portability.api import beam_fn_api_pb2_grpc
from apache_beam.runners import PipelineRunner, create_runner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

from bertforge.files.errors import ResumableError, UserError
from bertforge.files.processes import usable_cores
from bertforge.files.stores import Location
from bertforge.preprocessing.execution.beam_flags import asks_for_local_workers, check_flags
from bertforge.preprocessing.execution.local_workers import LocalWorkers, local_workers
from bertforge.preprocessing.execution.run_tasks import RunTasks
from bertforge.preprocessing.settings import CorpusSettings

Runner = Callable[[str, list[bytes]], None]  # (the stage's name, its orders for `RunTasks`)
_THREADS_A_WORKER = 2  # Beam gives each a fixed share of the items, and more shares than workers end more evenly


def worker_count(settings: CorpusSettings) -> int:
    if settings.dask.slurm and not settings.workers:
        return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    return settings.workers or usable_cores()


def check_runner(settings: CorpusSettings) -> None:
    if (settings.dask.slurm or settings.dask.address) and settings.runner != "dask":
        raise UserError("dask.address and dask.slurm have no effect on this runner. Set runner=dask.")
    if settings.dask.slurm and "SLURM_JOB_ID" not in os.environ:
        raise UserError("dask.slurm=true, but this is no Slurm job. Submit it with: sbatch slurm/preprocess.sh")
    if settings.runner not in ("local", "dask"):
        try:
            create_runner(settings.runner)
        except (ValueError, ImportError, AttributeError):
            raise UserError(
                f"runner={settings.runner} is not known. Choose local, dask or a Beam runner such as FlinkRunner."
            ) from None
    check_flags(settings.runner, settings.runner_options)


def _fill(pipeline: beam.Pipeline, name: str, orders: list[bytes]) -> None:
    pipeline | beam.Create(orders) | name.title() >> RunTasks()


def _run_locally(workers: LocalWorkers | None, count: int, flags: list[str], name: str, orders: list[bytes]) -> None:
    """The runner is named outright, as Beam's default one first tries to download a binary."""
    threads = min(_THREADS_A_WORKER * count, len(orders)) if workers else 1
    options = PipelineOptions(flags, direct_num_workers=threads, direct_running_mode="in_memory")
    with beam.Pipeline(FnApiRunner(), options) as pipeline:
        # This runner deals keys out in turn, which is more even than Reshuffle's random ones.
        keyed = pipeline | beam.Create(list(enumerate(orders)), reshuffle=False) | beam.GroupByKey()
        keyed | beam.Values() | beam.FlatMap(list) | name.title() >> RunTasks(workers)


def _run_with_workers(workers: LocalWorkers, count: int, flags: list[str], name: str, orders: list[bytes]) -> None:
    if len(orders) == 1 and not workers.started:  # a small job is done before a process would have started
        return _run_locally(None, 1, flags, name, orders)

    def check() -> None:
        if workers.failure:
            raise workers.failure

    workers.start(len(orders))
    _watching_workers(partial(_run_locally, workers, count, flags), check, name, orders)
    return check()


def _run_on_dask(address: str, flags: list[str], name: str, orders: list[bytes]) -> None:
    from apache_beam.runners.dask.dask_runner import DaskRunner

    # By default, up to 128 items would run one after another as a single task.
    pipeline = beam.Pipeline(
        DaskRunner(), PipelineOptions([f"--dask_client_address={address}", "--dask_partition_size=1", *flags])
    )
    _fill(pipeline, name, orders)
    result = pipeline.run()
    with result.client:
        result.wait_until_finish()


@contextmanager
def _loopback_pool(runner: PipelineRunner, options: PipelineOptions) -> Iterator[None]:
    """Serves LOOPBACK, for which Beam would take work from anyone on the network, from loopback alone."""
    portable = options.view_as(PortableOptions)
    if isinstance(runner, PortableRunner):
        runner.default_environment(options)  # fills in environment_type
    if not isinstance(runner, PortableRunner) or portable.environment_type != "LOOPBACK":
        yield
        return
    server = grpc.server(ThreadPoolExecutor())
    beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(BeamFnExternalWorkerPoolServicer(), server)
    portable.environment_type = "EXTERNAL"
    portable.environment_config = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield
    finally:
        server.stop(1)


def _run_elsewhere(runner: PipelineRunner, options: PipelineOptions, name: str, orders: list[bytes]) -> None:
    if isinstance(runner, PortableRunner) and not options.view_as(PortableOptions).job_endpoint:
        # Flink's runner would start another Java process for each pipeline, and keep them all until the job ends.
        server = runner.default_job_server(options)
        runner.default_job_server = lambda options: server
    with beam.Pipeline(runner, options) as pipeline:
        _fill(pipeline, name, orders)


def _reporting(runner: str, run: Runner, name: str, orders: list[bytes]) -> None:
    try:
        run(name, orders)
    except (Exception, SystemExit) as error:  # a runner has no error type of its own
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[-500:]}"
        raise ResumableError(f"runner={runner} failed ({cause}). Check its cluster and runner_options.") from None


def _watching_workers(run: Runner, check_workers: Callable[[], None], name: str, orders: list[bytes]) -> None:
    """The pipeline gets a thread that can be left: Beam waits for lost workers, and after Ctrl-C for busy ones."""
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run_to_the_end() -> None:
        try:
            run(name, orders)
        except BaseException as failure:
            outcomes.put(failure)
        else:
            outcomes.put(None)

    thread = threading.Thread(target=run_to_the_end, daemon=True)
    thread.start()
    while outcomes.empty():
        thread.join(1)
        check_workers()
    if failure := outcomes.get():
        raise failure


@contextmanager
def open_runner(settings: CorpusSettings, scratch: Location) -> Iterator[Runner]:
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL)  # what matters is raised
    name, flags, count = settings.runner, settings.runner_options, worker_count(settings)
    if name == "dask":
        from bertforge.preprocessing.execution.dask_cluster import dask_cluster

        with dask_cluster(settings.dask, count, scratch) as (address, check_workers):
            run = partial(_reporting, name, partial(_run_on_dask, address, flags))
            yield partial(_watching_workers, run, check_workers)
    elif name != "local" and not asks_for_local_workers(name, flags):
        runner, options = create_runner(name), PipelineOptions(flags)
        with _loopback_pool(runner, options):
            yield partial(_reporting, name, partial(_run_elsewhere, runner, options))
    elif count == 1:
        yield partial(_watching_workers, partial(_run_locally, None, 1, flags), lambda: None)
    else:
        with local_workers(count) as workers:
            yield partial(_run_with_workers, workers, count, flags)
