"""What a command would do with some arguments, for a peer that must do the same."""

from typing import Any

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.config import compose_settings
from bertforge.train.commands.pretrain_plan import make_plan
from bertforge.train.plan import Plan


def settings_of(command: str, *arguments: object) -> Any:
    return compose_settings(command, parse_arguments([*map(str, arguments), "out=unused"]))


def plan_of(*arguments: object) -> Plan:
    return make_plan(settings_of("pretrain", *arguments))
