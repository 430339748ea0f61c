"""Which keys take a URL. Any other would take s3://bucket for a local folder called "s3:"."""

import re
from collections.abc import Iterable
from typing import Any

from bertforge.files import keys
from bertforge.files.errors import UserError
from bertforge.files.remote.urls import is_url, parse_url, refuse_credentials

_OF_A_CORPUS = ("input", "sources.NAME.input", "out", "scratch")
_TAKE_URLS = {
    "vocab": (*_OF_A_CORPUS, "extend", "words"),
    "preprocess": (*_OF_A_CORPUS, "tokenizer", "exclude"),
    **dict.fromkeys(("inspect", "pretrain", "study", "evaluate"), ("data",)),
}
_WRITTEN = ("out", "scratch")
# These name no file, whatever they hold.
_NOT_PATHS = re.compile(
    r"text|wandb\..*|runner_options|dask\.address|(.*\.)?(label_names|missing_labels|text_field|\w+_column)"
)


def refuse_credentials_in(values: Iterable[tuple[str, Any]]) -> None:
    """Of (key, value). A word of the command line may be a URL with no key, or be cut at a "=" of its own."""
    for name, value in values:
        name = name.lstrip("+-~")
        if not _NOT_PATHS.fullmatch(name):
            refuse_credentials(f"{name}={value}", name if re.fullmatch(r"[\w.]+", name) else "the command")


def _check_url(command: str, settings: Any, name: str, given: str, offline: bool) -> None:
    refuse_credentials(given, name)
    if offline:
        raise UserError(f"offline=true allows no connection, and {name} is a URL. Copy the files to a disk first.")
    if re.sub(r"^sources\..*\.", "sources.NAME.", name) not in _TAKE_URLS.get(command, ()):
        remedy = "Name a folder on a disk, and copy it afterwards" if name in _WRITTEN else "Copy it to a disk first"
        raise UserError(f"{name} takes no URL in `bertforge {command}`. {remedy}.")
    if command == "evaluate" and settings.task != "mlm":
        raise UserError("data takes a URL in `bertforge evaluate` only with task=mlm. Copy it to a disk first.")
    if parse_url(given, name).scheme == "hf" and name in _WRITTEN:
        raise UserError(f"{name}={given}: the Hub is only read. Name a folder on a disk, or in s3:// or gs://.")


def check_urls(command: str, settings: Any, offline: bool = False) -> None:
    """It makes no connection."""
    for name, _, value in keys.walk(settings):
        for given in value if isinstance(value, list) else [value]:
            if isinstance(given, str) and is_url(given) and not _NOT_PATHS.fullmatch(name):
                _check_url(command, settings, name, given, offline)
