"""The Beam runners: local processes, a Dask cluster, or any other by its name."""

import logging
import os
import queue
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import apache_beam as beam
import grpc
import psutil
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.runners import PipelineRunner, create_runner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from bertforge.files.errors import ResumableError, UserError
from bertforge.files.processes import PARENT_VARIABLE, WORKER_VARIABLES, usable_cores
from bertforge.preprocessing.execution.beam_flags import check_flags
from bertforge.preprocessing.settings import CorpusSettings

_WORKER = "bertforge.preprocessing.execution.beam_worker"
Build = Callable[[bool, beam.Pipeline], None]  # (whether items must be dealt to workers, the pipeline to fill)
Runner = Callable[[Build, int], None]  # (the pipeline, how many items it has)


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


def _loopback_server(*arguments: Any, create: Callable[..., Any] = grpc.server, **options: Any) -> Any:
    """Beam offers no setting for this, and would take work from anyone on the network."""
    server = create(*arguments, **options)
    listen = server.add_insecure_port
    server.add_insecure_port = lambda address: listen(address.replace("[::]", "127.0.0.1"))
    return server


def _run_locally(workers: int, flags: list[str], build: Build, items: int) -> None:
    """The runner is named outright, as Beam's default one first tries to download a binary."""
    workers = min(workers, items)
    # Beam's own command for a worker is unquoted, and imports from the current folder.
    variables = " ".join(
        f"{name}={value}" for name, value in {**WORKER_VARIABLES, PARENT_VARIABLE: os.getpid()}.items()
    )
    processes = SubprocessSDKEnvironment.from_command_string(
        f"{variables} exec {shlex.quote(sys.executable)} -P -m {_WORKER}"
    )
    runner = FnApiRunner(default_environment=processes if workers > 1 else None)
    options = PipelineOptions(flags, direct_num_workers=workers)
    with mock.patch.object(grpc, "server", _loopback_server), beam.Pipeline(runner, options) as pipeline:
        build(True, pipeline)


def _run_on_dask(address: str, flags: list[str], build: Build, items: int) -> None:
    from apache_beam.runners.dask.dask_runner import DaskRunner

    # By default, up to 128 items would run one after another as a single task.
    pipeline = beam.Pipeline(
        DaskRunner(), PipelineOptions([f"--dask_client_address={address}", "--dask_partition_size=1", *flags])
    )
    build(False, pipeline)
    result = pipeline.run()
    with result.client:
        result.wait_until_finish()


def _run_elsewhere(runner: PipelineRunner, options: PipelineOptions, build: Build, items: int) -> None:
    if isinstance(runner, PortableRunner) and not options.view_as(PortableOptions).job_endpoint:
        # Flink's runner would start another Java process for each pipeline, and keep them all until the job ends.
        server = runner.default_job_server(options)
        runner.default_job_server = lambda options: server
    with mock.patch.object(grpc, "server", _loopback_server), beam.Pipeline(runner, options) as pipeline:
        build(False, pipeline)


def _reporting(name: str, run: Runner, build: Build, items: int) -> None:
    try:
        run(build, items)
    except (Exception, SystemExit) as error:  # a runner has no error type of its own
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[-500:]}"
        raise ResumableError(f"runner={name} failed ({cause}). Check its cluster and runner_options.") from None


def _watching_workers(run: Runner, check_workers: Callable[[], None], build: Build, items: int) -> None:
    """A local or Dask pipeline that has lost its workers waits for ever, so it gets a thread that can be left."""
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def note(failure: threading.ExceptHookArgs) -> None:
        if failure.thread is thread:
            outcomes.put(failure.exc_value)
        elif "Worker subprocess exited" in str(failure.exc_value):
            outcomes.put(ResumableError(f"a worker died ({failure.exc_value}). If memory ran out, lower workers."))

    def run_to_the_end() -> None:
        run(build, items)
        outcomes.put(None)

    thread = threading.Thread(target=run_to_the_end, daemon=True)
    usual_hook, threading.excepthook = threading.excepthook, note
    thread.start()
    while outcomes.empty():
        thread.join(1)
        check_workers()
    if failure := outcomes.get():
        raise failure  # and the hook stays, as Beam's other threads are about to fail too
    threading.excepthook = usual_hook


@contextmanager
def open_runner(settings: CorpusSettings, scratch: Path) -> Iterator[Runner]:
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL)  # what matters is raised
    name, flags, workers = settings.runner, settings.runner_options, worker_count(settings)
    if name == "dask":
        from bertforge.preprocessing.execution.dask_cluster import dask_cluster

        with dask_cluster(settings.dask, workers, scratch) as (address, check_workers):
            run = partial(_reporting, name, partial(_run_on_dask, address, flags))
            yield partial(_watching_workers, run, check_workers)
    elif name != "local":
        yield partial(_reporting, name, partial(_run_elsewhere, create_runner(name), PipelineOptions(flags)))
    else:
        try:
            yield partial(_watching_workers, partial(_run_locally, workers, flags), lambda: None)
        finally:
            for child in psutil.Process().children():  # before the job removes the folder that they write to
                with suppress(psutil.Error):
                    if _WORKER in child.cmdline():
                        child.kill()
