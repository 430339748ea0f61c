"""A Beam worker process that does not outlive its job."""

import logging
import signal
import sys

from bertforge.files.processes import collect_garbage_less_often, die_with_parent

if __name__ == "__main__":
    die_with_parent()
    collect_garbage_less_often()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the job's to report
    logging.disable(logging.WARNING)  # Beam narrates its start-up on the console
    from apache_beam.runners.worker import sdk_worker_main

    sdk_worker_main.main(sys.argv)
