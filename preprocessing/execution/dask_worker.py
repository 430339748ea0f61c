"""One worker of a job's own Dask cluster. Its arguments are the scheduler's address and the file with the job's key."""

import asyncio
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

from bertforge.files.processes import collect_garbage_less_often, die_with_parent


async def _serve(address: str, credentials: Path) -> None:
    import dask
    from distributed import Worker

    from bertforge.preprocessing.execution.dask_cluster import NO_PAGES, closed_config, quieten

    quieten()
    logging.getLogger().addHandler(logging.NullHandler())  # Beam warns on import about cloud libraries
    dask.config.set(closed_config(credentials) | {"distributed.worker.profile.enabled": False})
    # Work items bound their own memory, and keep nothing that Dask could move to disk.
    options = {
        "nthreads": 1,
        "memory_limit": 0,
        "death_timeout": 120,
        "dashboard": False,
        "dashboard_address": NO_PAGES,
    }
    with tempfile.TemporaryDirectory(prefix="bertforge-dask-") as folder:
        worker = await Worker(address, local_directory=folder, **options)
        await worker.finished()


if __name__ == "__main__":
    die_with_parent()
    collect_garbage_less_often()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the job's to report
    asyncio.run(_serve(sys.argv[1], Path(sys.argv[2])))
    os._exit(0)  # without waiting for an item that nobody needs any more
