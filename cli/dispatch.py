"""From the command line's words to a command's settings and code."""

import importlib
import importlib.metadata
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from tqdm import tqdm

from bertforge.cli.arguments import Arguments, parse_arguments, suggestion
from bertforge.cli.checks.unused_keys import hydra_warnings, warnings_for
from bertforge.cli.checks.urls import check_urls, refuse_credentials_in
from bertforge.cli.commands import COMMANDS, module_of, own_command
from bertforge.cli.completion import complete
from bertforge.cli.config import Config
from bertforge.cli.help import overview, show
from bertforge.cli.invocation import describe
from bertforge.cli.launch import launch
from bertforge.cli.sweep import Sweep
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


def _note_out_for_job_script(config: Config, settings: Any) -> None:
    """The script counts its attempts in `out`, which may come from a file or a ${...}."""
    if note := os.environ.get("BERTFORGE_OUT_NOTE"):
        if "${now:" in config.tree(resolve=False)["out"]:
            raise UserError(
                "out has ${now:...}, so a requeued job would start afresh in another folder. "
                "Use ${oc.env:SLURM_JOB_ID} in its place."
            )
        with suppress(OSError):
            Path(note).write_text(settings.out)


def checked_settings(name: str, words: list[str]) -> Any:
    """Of a command that a job will run later."""
    settings = Config(name, parse_arguments(words)).settings()
    check_urls(name, settings)
    keys.check(settings)
    return settings


def _run(name: str, arguments: Arguments, config: Config, words: list[str]) -> None:
    settings = config.settings()
    check_urls(name, settings, arguments.offline)
    warnings = _go_offline(settings) if arguments.offline else []
    keys.check(settings)
    warnings += [*_keep_runs_apart(settings), *config.outranked_groups(), *config.stale_references(settings)]
    warnings += warnings_for(settings, [key for key, value in arguments.overrides.items() if value is not None])
    warnings += hydra_warnings(arguments.hydra, settings_use_hydra=config.refers_to_hydra)
    if RENDEZVOUS_VARIABLE not in os.environ:  # or the command that started this local rank has warned already
        for warning in warnings:
            log.warning(warning)
    more: list[Any] = [own_command(words)] if COMMANDS[name].starts_ranks else []
    if COMMANDS[name].resumes:
        _note_out_for_job_script(config, settings)
        more.append(describe(name, words, arguments, config))
    if COMMANDS[name].composes:
        more.append(checked_settings)
    importlib.import_module(module_of(name)).run(settings, *more)


def dispatch(words: list[str], rank: int) -> None:
    _set_up_messages(rank)
    if not words or words[0] in ("-h", "--help", "help"):
        print(overview())
        return
    if "--version" in words:
        print(f"bertforge {importlib.metadata.version('bertforge')}")
        return
    refuse_credentials_in(word.partition("=")[::2] for word in words)  # before any error can repeat a word
    name = words[0]
    if name.startswith(("-sc", "--shell-completion")):
        complete(words[1:])
        return
    if name not in COMMANDS:
        raise UserError(f"there is no command {name}.{suggestion(name, COMMANDS)} `bertforge --help` lists them.")
    arguments = parse_arguments(words[1:], COMMANDS[name].positional)
    options = arguments.options
    if options.shell_completion:
        complete([word for word in words[1:] if "=" in word])
        return
    only_shows = options.help or options.hydra_help or options.cfg or options.info
    if options.resolve and not (options.help or options.cfg):
        raise UserError("--resolve goes with --cfg or --help. Add --cfg job, or leave it out.")
    if options.experimental_rerun:
        raise UserError("--experimental-rerun reads a pickle. Use --config-name RUN/config.yaml.")
    if options.multirun or "hydra.mode=MULTIRUN" in arguments.hydra:
        if only_shows:
            raise UserError("-m cannot go with an option that only prints. Leave -m out, and give one value a key.")
        launch(Sweep(name, arguments))
        return
    config = Config(name, arguments)
    refuse_credentials_in(pair for layer in config.layers.all for pair in layer.values.items())
    if only_shows:
        show(name, arguments, config)
    elif "hydra.mode" in config.hydra_keys and config.hydra.mode == RunMode.MULTIRUN and not options.run:
        launch(Sweep(name, arguments))
    else:
        _run(name, arguments, config, words)
