"""The entry point: runs a command, and turns a user's mistake into one line and an exit code."""

import dataclasses
import errno
import importlib
import io
import logging
import os
import sys
import time

import yaml
from tqdm import tqdm

from bertforge.cli.arguments import parse_arguments, suggestion
from bertforge.cli.commands import COMMANDS
from bertforge.cli.config import compose_settings
from bertforge.cli.help import command_help, overview
from bertforge.files import keys
from bertforge.files.errors import LostRankError, UserError
from bertforge.files.processes import die_with_parent
from bertforge.train.placement import launched_placement

_SECONDS_TO_DEFER = 5
_REMEDIES = {
    errno.ENOSPC: "Free some disk space, and run the same command again.",
    errno.EDQUOT: "Free some disk quota, and run the same command again.",
}


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _set_up_messages(rank: int) -> None:
    log = logging.getLogger("bertforge")
    log.handlers, log.propagate = [_AboveTheBar()], False
    log.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    # Beam warns on import about cloud libraries that no command uses, and a handler here keeps that off the console.
    logging.getLogger().addHandler(logging.NullHandler())


def _run(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help", "help"):
        print(overview())
        return
    name = words[0]
    if name not in COMMANDS:
        raise UserError(f"there is no command {name}.{suggestion(name, COMMANDS)} `bertforge --help` lists them.")
    arguments = parse_arguments(words[1:])
    settings = compose_settings(name, arguments)
    if arguments.offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
        if hasattr(settings, "wandb") and settings.wandb.mode != "disabled":
            settings.wandb.mode = "offline"
    if arguments.help:
        print(command_help(name, settings, arguments.config_dir))
    elif arguments.print_config:
        print(yaml.safe_dump(dataclasses.asdict(settings), sort_keys=False, allow_unicode=True), end="")
    else:
        keys.check(settings)
        command_line = [[sys.executable, "-P", "-m", "bertforge.cli", *words]] if COMMANDS[name].starts_ranks else []
        importlib.import_module(COMMANDS[name].module).run(settings, *command_line)


def _describe(error: UserError | OSError) -> str:
    if isinstance(error, UserError):
        return str(error)
    remedy = _REMEDIES.get(error.errno or 0, "Check the path and its permissions.")
    return f"{f'{error.filename}: ' if error.filename else ''}{error.strerror or error}. {remedy}"


def main() -> int:
    die_with_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a batch job's locale may be ASCII
    rank = 0
    try:
        placement = launched_placement()
        rank = placement.rank if placement else 0
        _set_up_messages(rank)
        _run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        # Most errors strike every rank. The launcher ends all ranks once one exits, so those that wait stay silent.
        time.sleep(_SECONDS_TO_DEFER * ((rank > 0) + 2 * isinstance(error, LostRankError)))
        print(f"error: {f'rank {rank}: ' if rank else ''}{_describe(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if rank == 0 and not launched_placement():
            print("interrupted", file=sys.stderr)
        return 130
    return 0
