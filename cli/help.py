"""The text of --help."""

import json
from typing import Any

from bertforge.cli.commands import COMMANDS
from bertforge.cli.config import group_options
from bertforge.files import keys


def overview() -> str:
    commands = [f"  {name:<12}{command.summary}" for name, command in COMMANDS.items()]
    usage = "usage: bertforge COMMAND key=value ..."
    return "\n".join([usage, "", *commands, "", "`bertforge COMMAND --help` lists a command's keys."])


def as_typed(value: Any) -> str | None:
    """A default as it would be written on the command line, or None if the user must give the key."""
    if value in (keys.REQUIRED, [keys.REQUIRED]):
        return None
    return value if isinstance(value, str) else json.dumps(value).replace(" ", "")


def command_help(name: str, settings: Any, config_dir: str | None) -> str:
    command = COMMANDS[name]
    rows = [(f"{group}=", " | ".join(group_options(group, config_dir))) for group in command.groups]
    for key, field, value in keys.walk(settings):
        text = field.metadata["help"]
        if choices := field.metadata["choices"]:
            text += f" ({' | '.join(map(str, choices))})"
        default = as_typed(value)
        rows.append((f"{key}=", f"required: {text}") if default is None else (f"{key}={default}", text))
    rows.append(("offline=false", "true allows no connection beyond the job's own processes"))
    rows.append(("--cfg job", "print the config and stop"))
    if command.groups:
        rows.append(("--config-dir DIR", "also look in DIR for the groups' YAML files"))
    lines = [f"  {left:<29} {right}" for left, right in rows]
    return "\n".join(
        [
            f"usage: bertforge {name} key=value ...",
            "",
            f"{command.summary[0].upper()}{command.summary[1:]}.",
            "",
            *lines,
        ]
    )
