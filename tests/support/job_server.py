"""Stands in for `java -jar` of Flink's job server: Beam's own Python job server, on the port that it is told."""

import sys
import threading
from unittest import mock

import grpc
from apache_beam.runners.portability.local_job_service import LocalJobServicer


def loopback_server(*arguments, create=grpc.server, **options):
    """Beam's job server would listen on every interface."""
    server = create(*arguments, **options)
    listen = server.add_insecure_port
    server.add_insecure_port = lambda address: listen(address.replace("[::]", "127.0.0.1"))
    return server


class NotingJobs(LocalJobServicer):
    def Run(self, *arguments, **options):
        note("job")
        return super().Run(*arguments, **options)


def note(event):
    with open(sys.argv[sys.argv.index("-jar") + 1], "a") as file:
        print(event, file=file)


note("start")
with mock.patch.object(grpc, "server", loopback_server):
    server = NotingJobs()
    server.start_grpc_server(int(sys.argv[sys.argv.index("--job-port") + 1]))
    threading.Event().wait()
