"""From the command line's words to a command's settings and code."""

import dataclasses
import importlib
import logging
import os
import sys

import yaml
from tqdm import tqdm

from bertforge.cli.arguments import parse_arguments, suggestion
from bertforge.cli.commands import COMMANDS, module_of
from bertforge.cli.config import compose_settings
from bertforge.cli.help import command_help, overview
from bertforge.files import keys
from bertforge.files.errors import UserError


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


def dispatch(words: list[str], rank: int) -> None:
    _set_up_messages(rank)
    if not words or words[0] in ("-h", "--help", "help"):
        print(overview())
        return
    name = words[0]
    if name not in COMMANDS:
        raise UserError(f"there is no command {name}.{suggestion(name, COMMANDS)} `bertforge --help` lists them.")
    arguments = parse_arguments(words[1:], COMMANDS[name].positional)
    settings = compose_settings(name, arguments)
    if arguments.offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
        if hasattr(settings, "runner") and (settings.runner not in ("local", "dask") or settings.dask.address):
            raise UserError(
                "offline=true allows only the job's own workers. Use runner=local, or dask with no address."
            )
        if hasattr(settings, "wandb") and settings.wandb.mode != "disabled":
            settings.wandb.mode = "offline"
    if arguments.help:
        print(command_help(name, settings, arguments.config_dir))
    elif arguments.print_config:
        print(yaml.safe_dump(dataclasses.asdict(settings), sort_keys=False, allow_unicode=True), end="")
    else:
        keys.check(settings)
        command_line = [[sys.executable, "-P", "-m", "bertforge.cli", *words]] if COMMANDS[name].starts_ranks else []
        importlib.import_module(module_of(name)).run(settings, *command_line)
