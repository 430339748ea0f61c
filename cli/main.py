"""The entry point: runs a command, and turns however it ends into at most one line and an exit code."""

import errno
import io
import os
import signal
import sys
import time

from bertforge.files.errors import LostRankError, UserError
from bertforge.files.processes import collect_garbage_less_often, die_with_parent, keep_few_plans, run_without_teardown
from bertforge.train.distributed import signals
from bertforge.train.distributed.placement import launched_placement

_SECONDS_TO_DEFER = 5
_REMEDIES = {
    errno.ENOSPC: "Free some disk space, and run the same command again.",
    errno.EDQUOT: "Free some disk quota, and run the same command again.",
}


def _report(error: UserError | OSError, rank: int) -> None:
    if not isinstance(error, LostRankError):
        signals.mark_real_error()
    # Most errors strike every rank. The launcher ends all ranks once one exits, so those that wait stay silent.
    if turns := (rank > 0) + 2 * isinstance(error, LostRankError):
        signals.handle_stop_signals(signal.SIG_DFL)
        if signal.SIGTERM in signals.received:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(turns * _SECONDS_TO_DEFER)
    message = str(error)
    if isinstance(error, OSError):
        remedy = _REMEDIES.get(error.errno or 0, "Check the path, its permissions and the free space.")
        message = f"{f'{error.filename}: ' if error.filename else ''}{error.strerror or error}. {remedy}"
    print(f"error: {f'rank {rank}: ' if rank else ''}{message}", file=sys.stderr)
    if isinstance(error, LostRankError):
        signals.give_up_on_other_ranks()


def _run() -> int:
    die_with_parent()
    collect_garbage_less_often()
    keep_few_plans()
    trains = sys.argv[1:2] in (["pretrain"], ["finetune"])
    if trains:
        signals.defer_stop_signals()  # before the slow imports below
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a batch job's locale may be ASCII
    placement = None
    try:
        placement = launched_placement()
        from bertforge.cli.dispatch import dispatch

        dispatch(sys.argv[1:], placement.rank if placement else 0)
        sys.stdout.flush()
    except signals.Stopped as stop:
        # Rank 0 alone reports it: a launcher that saw another rank fail would kill rank 0 while it closes the run.
        return 0 if placement and placement.rank else stop.exit_code
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        _report(error, placement.rank if placement else 0)
        return 1
    except KeyboardInterrupt:
        if not placement:
            print("interrupted", file=sys.stderr)
        return signals.EXIT_INTERRUPTED
    return 0


def main() -> int:
    return run_without_teardown(_run)
