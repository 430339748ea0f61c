"""Prints docs/keys.md from the commands' settings, so that the page cannot fall behind them. `make docs` runs it."""

import dataclasses

from bertforge.cli.arguments import Arguments
from bertforge.cli.commands import COMMANDS
from bertforge.cli.config import compose_settings
from bertforge.cli.config_files import ConfigFiles
from bertforge.cli.help import as_typed
from bertforge.files import keys
from bertforge.preprocessing.settings import SourceSettings

INTRODUCTION = """\
# Commands and keys

<!-- Written by docs/write_keys.py. To change it, edit the settings.py files and run `make docs`. -->

```sh
bertforge COMMAND key=value ...
bertforge COMMAND --help         # this page's table for that command
bertforge COMMAND ... --cfg job  # print every key's value, and stop
```

- A dot reaches a nested key, as in `optimizer.lr=5e-4`. If a key is given twice, the last value counts.
- A list is written `[128,512]`, with no spaces. In zsh, put quotes around it.
- `null` means "not set", and the table says what happens then.
- Paths and text are taken as you type them. Only `out` and `wandb.*` resolve `${...}`.
- Keys can also come from YAML files, and `-m` sweeps them: see [config files and sweeps](guides/configs.md).
- Every command also takes `offline=true`, which allows no connection beyond the job's own processes.
- Progress and messages go to standard error, and results to standard output.
"""

GROUPS = {
    "model": "the model's [size](guides/pretraining.md#choose-a-model)",
    "recipe": "a [set of defaults](guides/pretraining.md#choose-a-recipe) for the other keys",
    "optimizer": "the optimizer, with its own defaults for `optimizer.*`",
    "objective": "[what the model learns](guides/objectives.md)",
}


def options_of(group: str) -> list[str]:
    return ConfigFiles("pretrain", (), Arguments()).options_of(group)


def legal_values(field: dataclasses.Field) -> str:
    choices, least, most = (field.metadata[name] for name in ("choices", "least", "most"))
    if choices:
        return ", ".join(f"`{as_typed(choice)}`" for choice in choices)
    if least is None:
        return ""
    return f"{least:,} or more" if most is None else f"{least:,} to {most:,}"


def row(key: str, default: str, meaning: str, values: str) -> str:
    return f"| `{key}` | {default} | {meaning} | {values} |"


def set_by_groups(name: str) -> dict[str, str]:
    """For each key whose default depends on the choice of a model, recipe or optimizer, that group's name."""
    owners: dict[str, str] = {}
    for group in COMMANDS[name].groups:
        options = [compose_settings(name, Arguments({group: option})) for option in options_of(group)]
        for leaves in zip(*map(keys.walk, options), strict=True):
            key, values = leaves[0][0], {repr(value) for _, _, value in leaves}
            # The model's size also picks a recipe, and a recipe an optimizer.
            if len(values) > 1 and (group == "recipe" or key.startswith(f"{group}.")):
                owners.setdefault(key, group)
    return owners


def section(name: str) -> str:
    command, owners = COMMANDS[name], set_by_groups(name)
    lines = [f"## {name}", "", f"{command.summary[0].upper()}{command.summary[1:]}.", ""]
    if command.groups:
        usual = command.usual_groups({}, False) or {"optimizer": "adamw"}
        defaults = " ".join(f"{group}={option}" for group, option in usual.items())
        lines += [f"The defaults shown are those with `{defaults}`.", ""]
    lines += ["| key | default | meaning | values |", "|---|---|---|---|"]
    for group in command.groups:
        lines.append(row(group, "", GROUPS[group], ", ".join(f"`{one}`" for one in options_of(group))))

    leaves = list(keys.walk(compose_settings(name, Arguments())))
    if any(key == "sources" for key, _, _ in leaves):
        leaves = [leaf for leaf in leaves if leaf[0] != "sources"] + list(keys.walk(SourceSettings(), "sources.NAME."))
    # What must be given comes first.
    leaves.sort(key=lambda leaf: as_typed(leaf[2]) is not None or leaf[0].startswith("sources."))
    for key, field, value in leaves:
        default = "**required**" if (typed := as_typed(value)) is None else f"`{typed}`"
        if key in owners:
            default += f", from `{owners[key]}`"
        if key == "sources.NAME.input":
            default = "required for each source"
        lines.append(row(key, default, field.metadata["help"], legal_values(field)))
    return "\n".join(lines) + "\n"


def page() -> str:
    contents = " · ".join(f"[{name}](#{name})" for name in COMMANDS)
    return "\n".join([INTRODUCTION, contents + "\n", *map(section, COMMANDS)])


if __name__ == "__main__":
    print(page(), end="")
