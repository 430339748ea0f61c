"""`bertforge preprocess`: from a corpus to shards, a Beam stage at a time."""

import logging
import time
from functools import partial

from bertforge.files import outputs, stores
from bertforge.files.locks import exclusive
from bertforge.preprocessing.execution import runners
from bertforge.preprocessing.execution.scratch import kept_if_resumable
from bertforge.preprocessing.execution.waves import run_stage
from bertforge.preprocessing.pipeline import output, steps
from bertforge.preprocessing.pipeline.job import checked_request
from bertforge.preprocessing.settings import PreprocessSettings

log = logging.getLogger(__name__)


def run(settings: PreprocessSettings) -> None:
    outputs.visible_entries(stores.locate(settings.out, "out"))
    runners.check_runner(settings)
    request = checked_request(settings)
    with exclusive(request.out) as check_lock:
        started, job = time.monotonic(), output.open_job(request, runners.worker_count(settings))

        def abandon() -> None:
            check_lock()  # or the files are now those of another start of this job
            output.abandon(job)

        with kept_if_resumable(abandon):
            with runners.open_runner(settings, job.scratch.work) as runner:
                for stage in steps.stages_of(job):
                    check_lock()
                    run_stage(runner, job.journal(stage), partial(steps.PLANS[stage], job))
            check_lock()
            has_written = steps.finish(job)
    if has_written:
        megabytes, seconds = job.corpus.size / 1e6, time.monotonic() - started
        log.info("%.1f MB of input in %.0f s: %.2f MB/s", megabytes, seconds, megabytes / seconds)
