"""Splitting the command line into options and key=value overrides."""

import difflib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from bertforge.files.errors import UserError


@dataclass
class Arguments:
    overrides: dict[str, str] = field(default_factory=dict)  # the last value of a key counts
    words: list[str] = field(default_factory=list)  # those without a key
    help: bool = False
    print_config: bool = False
    config_dir: str | None = None
    offline: bool = False


def suggestion(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [name for name in known if name.endswith(f".{word}")] or difflib.get_close_matches(word, known, 1)
    return f" Did you mean {close[0]}?" if close else ""


def parse_arguments(words: list[str], positional: str | None = None) -> Arguments:
    arguments = Arguments()
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if word in ("-h", "--help"):
            arguments.help = True
        elif name in ("--cfg", "-c"):
            if (value or next(remaining, "")) != "job":
                raise UserError("--cfg takes one value. Write --cfg job.")
            arguments.print_config = True
        elif name in ("--config-dir", "-cd"):
            arguments.config_dir = value or next(remaining, "")
        elif positional and word[:1] != "-" and (not equals or os.path.exists(word)):
            arguments.words.append(word)
        elif word.startswith("-") or not equals:
            example = f"{name.lstrip('-').replace('-', '_')}={value or 'VALUE'}" if word[:1] == "-" else "key=value"
            raise UserError(f'cannot read "{word}". Settings are written as {example}; quote a value with spaces.')
        elif name == "offline":
            if value.lower() not in ("true", "false"):
                raise UserError(f"offline={value} is not known. Choose from true, false.")
            arguments.offline = value.lower() == "true"
        else:
            arguments.overrides[name.lstrip("+")] = value
    if positional and arguments.words:
        if positional in arguments.overrides:
            raise UserError(f'{positional}= is given, and so is the plain word "{arguments.words[0]}". Use one way.')
        arguments.overrides[positional] = arguments.words[-1]
    return arguments
