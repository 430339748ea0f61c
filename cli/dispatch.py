"""From the command line's words to a command's settings and code."""

import dataclasses
import importlib
import logging
import os
import sys
from typing import Any

import yaml
from tqdm import tqdm

from bertforge.cli.arguments import parse_arguments, suggestion
from bertforge.cli.commands import COMMANDS, module_of
from bertforge.cli.config import compose_settings
from bertforge.cli.help import command_help, overview
from bertforge.cli.unused_keys import warnings_for
from bertforge.files import keys
from bertforge.files.errors import UserError
from bertforge.train.distributed.placement import RENDEZVOUS_VARIABLE
from bertforge.train.settings import FinetuneSettings

log = logging.getLogger(__name__)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _set_up_messages(rank: int) -> None:
    own = logging.getLogger("bertforge")
    own.handlers, own.propagate = [_AboveTheBar()], False
    own.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    # Beam warns on import about cloud libraries that no command uses, and a handler here keeps that off the console.
    logging.getLogger().addHandler(logging.NullHandler())


def _go_offline(settings: Any) -> list[str]:
    """Returns warnings."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    if hasattr(settings, "runner") and (settings.runner not in ("local", "dask") or settings.dask.address):
        raise UserError("offline=true allows only the job's own workers. Use runner=local, or dask with no address.")
    if not hasattr(settings, "wandb") or settings.wandb.mode == "disabled":
        return []
    was_online, settings.wandb.mode = settings.wandb.mode == "online", "offline"
    return ["wandb.mode=online has no effect: offline=true outranks it. Give one of the two."] if was_online else []


def _keep_runs_apart(settings: Any) -> list[str]:
    """Under one id, W&B would take all the runs of a command for one. Returns warnings."""
    if not (isinstance(settings, FinetuneSettings) and (settings.seeds > 1 or settings.task == "glue")):
        return []
    cause = "names one run, and this command trains one for each task and seed"
    if settings.wandb.id:
        raise UserError(f"wandb.id {cause}. Leave it out; `bertforge sync` can give one of them a new id.")
    return [f"WANDB_RUN_ID {cause}. Each gets an id of its own."] if os.environ.pop("WANDB_RUN_ID", None) else []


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
    warnings = _go_offline(settings) if arguments.offline else []
    if arguments.help:
        print(command_help(name, settings, arguments.config_dir))
    elif arguments.print_config:
        print(yaml.safe_dump(dataclasses.asdict(settings), sort_keys=False, allow_unicode=True), end="")
    else:
        keys.check(settings)
        warnings += [*_keep_runs_apart(settings), *warnings_for(settings, arguments.overrides)]
        if arguments.config_dir and not COMMANDS[name].groups:
            warnings.append(f"--config-dir has no effect: {name} reads no YAML file. Leave it out.")
        if RENDEZVOUS_VARIABLE not in os.environ:  # or the command that started this local rank has warned already
            for warning in warnings:
                log.warning(warning)
        command_line = [[sys.executable, "-P", "-m", "bertforge.cli", *words]] if COMMANDS[name].starts_ranks else []
        importlib.import_module(module_of(name)).run(settings, *command_line)
