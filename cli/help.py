"""What --help, --cfg and --info print."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from bertforge.cli.arguments import Arguments, options_parser
from bertforge.cli.commands import COMMANDS
from bertforge.cli.config import Config
from bertforge.cli.config_files import PRIMARY, explaining_faults
from bertforge.files import keys
from bertforge.files.errors import UserError
from bertforge.train.width_rule import values_at_width

_OPTIONS = {
    "offline=false": "true allows no connection beyond the job's own processes",
    "~KEY": "unset a key that a recipe or a file has set",
    "--config-name FILE": "take keys from this YAML file, such as a run's config.yaml",
    "--config-dir DIR": "also look in DIR for YAML files, as for +experiment=NAME",
    "--config-path DIR": "the same, but its files outrank ours of the same name",
    "--cfg job [--resolve]": "print the config and stop",
    "-m": "sweep: one run for each combination of values such as seed=1,2",
}


def overview() -> str:
    commands = [f"  {name:<12}{command.summary}" for name, command in COMMANDS.items()]
    usage = "usage: bertforge COMMAND key=value ..."
    ending = ["`bertforge COMMAND --help` lists a command's keys, and `bertforge --version` prints the version."]
    ending.append('For tab completion in bash: eval "$(bertforge -sc install=bash)"')
    return "\n".join([usage, "", *commands, "", *ending])


def as_typed(value: Any) -> str | None:
    """A default as it would be written on the command line, or None if the user must give the key."""
    if value in (keys.REQUIRED, [keys.REQUIRED]):
        return None
    return value if isinstance(value, str) else json.dumps(value).replace(" ", "")


def _tree_to_show(config: Config, resolve: bool) -> dict[str, Any]:
    """With the values of the keys in `by_size`, unless they depend on a model or a run that is stored."""
    tree = config.tree(resolve)
    if not tree.get("by_size"):
        return tree
    settings = config.settings(resolve)
    numbers = settings.model.hidden, settings.batch_size, settings.optimizer.lr
    is_stored = settings.init or settings.resume_from or Path(settings.out, "run.json").expanduser().exists()
    if is_stored or not all(isinstance(number, int | float) for number in numbers):
        return tree
    for key, value in values_at_width(settings, settings.model.hidden).items():
        section, _, name = key.rpartition(".")
        (tree[section] if section else tree)[name] = value
    return tree | {"by_size": []}


def _command_help(name: str, config: Config, resolve: bool) -> str:
    command, files = COMMANDS[name], config.layers.files
    rows = [(f"{group}=", " | ".join(files.options_of(group))) for group in files.groups()]
    for key, field, value in keys.walk(config.layers.schema.settings(_tree_to_show(config, resolve))):
        text = field.metadata["help"]
        if choices := field.metadata["choices"]:
            text += f" ({' | '.join(str(as_typed(one)) for one in choices)})"
        default = as_typed(value)
        rows.append((f"{key}=", f"required: {text}") if default is None else (f"{key}={default}", text))
    lines = [f"  {left:<29} {right}" for left, right in [*rows, *_OPTIONS.items()]]
    return "\n".join(
        [
            f"usage: bertforge {name} key=value ...",
            "",
            f"{command.summary[0].upper()}{command.summary[1:]}.",
            "",
            *lines,
        ]
    )


def _as_yaml(arguments: Arguments, config: Config) -> str:
    options = arguments.options
    tree: Any = {} if options.cfg == "hydra" else _tree_to_show(config, options.resolve)
    if options.cfg != "job":
        with explaining_faults("hydra"):
            own: Any = OmegaConf.to_container(config.hydra, resolve=options.resolve, enum_to_str=True)
        tree = {"hydra": {key: value for key, value in own.items() if key not in ("help", "hydra_help")}} | tree
    for name in options.package.split(".") if options.package not in (None, "_global_") else ():
        if not (isinstance(tree, dict) and name in tree):
            raise UserError(f"--package {options.package}: the config has no such key. Leave it out to see them all.")
        tree = tree[name]
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True) if isinstance(tree, dict | list) else f"{tree}\n"


def show(name: str, arguments: Arguments, config: Config) -> None:
    options, files = arguments.options, config.layers.files
    if options.help:
        print(_command_help(name, config, options.resolve))
    elif options.cfg or options.info == "config":
        options.cfg = options.cfg or "job"
        print(_as_yaml(arguments, config), end="")
    elif options.hydra_help:
        files.hydra.hydra_help(None, options_parser(), argparse.Namespace(overrides=[]))
    else:
        # Not Hydra's "config", which is of the files alone.
        for part in ("plugins", "searchpath", "defaults-tree", "defaults") if options.info == "all" else [options.info]:
            logging.getLogger().handlers = []  # each call adds one
            files.hydra.show_info(part, PRIMARY, files.overrides_for(config.layers.groups))
