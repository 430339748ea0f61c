"""A worker process of the local runner. Its argument is the descriptor of its connection to the job."""

import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from bertforge.files.processes import collect_garbage_less_often, die_with_parent


def _serve(connection: Connection) -> None:
    from bertforge.files.errors import UserError
    from bertforge.preprocessing.execution.tasks import run_task

    while True:
        order = connection.recv_bytes()
        try:
            run_task(*pickle.loads(order))
        except (UserError, OSError) as error:  # not even the failure could be written down
            connection.send(error)
        except Exception:
            connection.send(RuntimeError(f"in a worker:\n{traceback.format_exc()}"))
        else:
            connection.send(None)


if __name__ == "__main__":
    die_with_parent()
    collect_garbage_less_often()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the job's to report
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
