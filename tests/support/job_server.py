"""Stands in for `java -jar` of Flink's job server: Beam's own Python job server, on the port that it is told."""

import sys
import threading
from unittest import mock

import grpc
from apache_beam.runners.portability.local_job_service import LocalJobServicer

from bertforge.preprocessing.execution.runners import _loopback_server


class NotingJobs(LocalJobServicer):
    def Run(self, *arguments, **options):
        note("job")
        return super().Run(*arguments, **options)


def note(event):
    with open(sys.argv[sys.argv.index("-jar") + 1], "a") as file:
        print(event, file=file)


note("start")
with mock.patch.object(grpc, "server", _loopback_server):
    server = NotingJobs()
    server.start_grpc_server(int(sys.argv[sys.argv.index("--job-port") + 1]))
    threading.Event().wait()
