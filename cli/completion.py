"""Tab completion. Hydra's scripts hook it into the shell, and ask here, as Hydra knows nothing of our commands."""

import glob
import os
import re
from contextlib import suppress

from bertforge.cli.arguments import Arguments, options_parser, parse_arguments
from bertforge.cli.commands import COMMANDS
from bertforge.cli.config_files import ConfigFiles, explaining_faults
from bertforge.cli.schema import Schema, is_text
from bertforge.files.errors import UserError

_INERT = re.compile(r"[\w+~=./@,:-]+")  # the shell expands what it is offered, so a file's name could run as code


def _paths(start: str) -> list[str]:
    return [path + "/" * os.path.isdir(path) for path in glob.glob(f"{glob.escape(start)}*")]


def _candidates(name: str, earlier: list[str], word: str) -> list[str]:
    if word.startswith("-"):
        return list(options_parser()._option_string_actions)
    if earlier and re.fullmatch(r"-c[npd]|--config-\w+", earlier[-1]):
        return _paths(word)
    schema, files = Schema(name), ConfigFiles(name, COMMANDS[name].groups, Arguments())
    with suppress(UserError):  # the line is not finished
        files = ConfigFiles(name, COMMANDS[name].groups, parse_arguments(earlier, COMMANDS[name].positional))
    typed, equals, value = word.partition("=")
    key = typed.lstrip("+~")
    if not equals:
        sign = typed.removesuffix(key)
        names = [f"{sign}{one}{'' if sign == '~' else '='}" for one in (*files.groups(), *schema.fields, "offline")]
        return names + (_paths(word) if COMMANDS[name].positional else [])
    field = schema.field_of(key)
    if field is None:
        values = ["true", "false"] if key == "offline" else files.options_of(key)
    elif field.type in (bool, bool | None):
        values = ["true", "false"]
    else:
        values = field.metadata["choices"] or (_paths(value) if is_text(field) else [])
    return [f"{typed}={str(one).lower() if isinstance(one, bool) else one}" for one in values]


def complete(words: list[str]) -> None:
    if len(words) != 1 or not re.fullmatch(r"(install|uninstall|query)=(bash|zsh|fish)", words[0]):
        raise UserError("-sc takes install= or uninstall=, with bash, zsh or fish. Write, say: -sc install=bash")
    if not words[0].startswith("query"):
        with explaining_faults("-sc"):
            ConfigFiles("bertforge", (), Arguments()).hydra.shell_completion(None, words)
        return
    line = os.environ.get("COMP_LINE", "")
    line = line[: int(os.environ.get("COMP_POINT") or len(line))]
    *earlier, word = re.split(r"\s+", line.lstrip())[1:] or [""]
    offered = list(COMMANDS) if not earlier else []
    if earlier and earlier[0] in COMMANDS:
        offered = _candidates(earlier[0], earlier[1:], word)
    print(*sorted(one for one in offered if one.startswith(word) and _INERT.fullmatch(one)), sep="\n")
