"""`-m`: one run for each combination of values, each in an `out` of its own, all checked before the first starts."""

import dataclasses
import itertools
import json
import math
import os
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from bertforge.cli.arguments import Arguments, split_at_commas
from bertforge.cli.checks.urls import check_urls
from bertforge.cli.commands import COMMANDS
from bertforge.cli.config import Config
from bertforge.cli.config_files import ConfigFiles, escaped, explaining_faults
from bertforge.cli.schema import Schema, is_interpolated, is_text
from bertforge.files import keys
from bertforge.files.errors import UserError
from bertforge.files.keys import flatten
from bertforge.files.stores import is_url

MOST_RUNS = 1000  # Slurm's usual limit on a job array
_NEVER_SWEPT = ("out", "text", "wandb.notes", "wandb.name")  # a comma is part of these
_FUNCTION = re.compile(r"(choice|range|glob|sort|shuffle|interval|tag)\(.*\)")
_FILE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".npy", ".html", ".htm")
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Job:
    name: str  # such as optimizer.lr=0.001,seed=1
    arguments: Arguments
    settings: Any


def _alternatives(key: str, value: str, schema: Schema, files: ConfigFiles) -> list[str]:
    if is_text(schema.field_of(key)) and not _FUNCTION.fullmatch(value):
        if key in _NEVER_SWEPT or "," not in value or os.path.exists(value):
            return [value]
        return re.split(r"(?<=\]),(?=\[)", value) if value.startswith("[") else split_at_commas(value)
    try:
        (override,) = OverridesParser.create(files.hydra.config_loader).parse_overrides([f"{key}={value}"])
    except HydraException:
        return [value]  # to be refused with the run's other values
    if not override.is_sweep_override():
        return [value]
    if not override.is_discrete_sweep():
        raise UserError(f"{key}={value} is no list of values. Write them out, or use range(). W&B's sweeps can sample.")
    values = override.sweep_iterator() if is_text(schema.field_of(key)) else override.sweep_string_iterator()
    return [str(getattr(one, "text", one)) for one in itertools.islice(values, MOST_RUNS + 1)]


def _name(swept: dict[str, str]) -> str:
    """For a folder. It follows from the values, so a sweep that is run again, or widened, finds its runs."""
    plain = {key: re.sub(r"[^\w.+-]|\.(?=[^\W\d]|\.)", "_", value) for key, value in swept.items()}
    name = ",".join(f"{key}={value}" for key, value in plain.items()) or "run"
    if len(name.encode()) > _LONGEST_NAME:
        name = f"{name.encode()[:_LONGEST_NAME].decode(errors='ignore')}-{zlib.crc32(repr(swept).encode()):08x}"
    return name


def _inside(out: str, name: str) -> str:
    """With out=scores.csv, a run writes scores/NAME.csv."""
    stem, suffix = os.path.splitext(out)
    return os.path.join(stem, name + suffix) if suffix.lower() in _FILE_SUFFIXES else os.path.join(out, name)


def _spelt(key: str, value: Any) -> str:
    """So that the command line gives this value back."""
    value = escaped(value) if is_interpolated(key) else value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Sweep:
    def __init__(self, name: str, arguments: Arguments) -> None:
        self.command, self._arguments = name, arguments
        self._schema, self._files = Schema(name), ConfigFiles(name, COMMANDS[name].groups, arguments)
        typed = self._values(arguments.overrides)
        self.first = Config(name, self._with({key: values[0] for key, values in typed.items()}), job=0)
        self.first.tree()  # fixes ${now:...}
        with explaining_faults("hydra.sweeper"):
            sweeper = self.first.hydra.sweeper
            if not sweeper._target_.endswith(".BasicSweeper"):
                raise UserError("only Hydra's basic sweeper is supported. To search for values, use a W&B sweep.")
            in_files = {key.lstrip("+"): str(value) for key, value in (sweeper.params or {}).items()}
            self.folder = str(self.first.hydra.sweep.dir)
        if is_url(self.folder):
            raise UserError("hydra.sweep.dir takes no URL, as it holds the sweep's logs. Name a folder on a disk.")
        values = self._values(in_files) | typed
        if math.prod(map(len, values.values())) > MOST_RUNS:
            raise UserError(f"this sweep has over {MOST_RUNS:,} runs. Sweep fewer values at a time.")
        combinations = [dict(zip(values, one, strict=True)) for one in itertools.product(*values.values())]
        swept = [key for key in values if len(values[key]) > 1]
        self.jobs = [self._job(number, chosen, swept) for number, chosen in enumerate(combinations)]
        if len({job.name for job in self.jobs}) < len(self.jobs):
            ((twice, _),) = Counter(job.name for job in self.jobs).most_common(1)
            raise UserError(f"two runs of this sweep would both be {twice}. Give each value once.")
        ids = [job.settings.wandb.id for job in self.jobs if COMMANDS[name].resumes and job.settings.wandb.id]
        if len(set(ids)) < len(ids):
            raise UserError(f"wandb.id={ids[0]} names one run, and this sweep has several. Leave it out, or vary it.")
        if getattr(self.jobs[0].settings, "out", None):
            self._give_each_an_out()

    def _values(self, overrides: dict[str, Any]) -> dict[str, list[str]]:
        given = {key: value for key, value in overrides.items() if value is not None}
        values = {key: _alternatives(key, value, self._schema, self._files) for key, value in given.items()}
        if empty := [key for key in values if not values[key]]:
            raise UserError(f"{empty[0]}={given[empty[0]]} has no values. Give at least one.")
        return values

    def _with(self, values: dict[str, str]) -> Arguments:
        return dataclasses.replace(self._arguments, overrides=self._arguments.overrides | values)

    def _job(self, number: int, chosen: dict[str, str], swept: list[str]) -> Job:
        config = Config(self.command, self._with(chosen), number, self.first)
        settings, written = config.settings(), flatten(config.tree(resolve=False))
        check_urls(self.command, settings, self._arguments.offline)
        keys.check(settings)
        # The run is a command of its own, which knows nothing of the sweep. So it gets every ${...} resolved.
        resolved = {
            key: _spelt(key, value) for key, value in flatten(config.tree()).items() if value != written.get(key)
        }
        arguments = self._with(chosen | resolved)
        arguments.hydra = [word for word in arguments.hydra if "hydra.searchpath=" in word]
        arguments.hydra += ["hydra.mode=RUN"] * ("hydra.mode" in config.hydra_keys)
        return Job(_name({key: chosen[key] for key in swept}), arguments, settings)

    def _give_each_an_out(self) -> None:
        outs = [job.settings.out for job in self.jobs]
        # An out such as runs/${seed} may tell the runs apart already.
        if "${" not in self.first.tree(resolve=False)["out"] or len(set(outs)) < len(outs):
            outs = [_inside(out, job.name) for out, job in zip(outs, self.jobs, strict=True)]
        for out, job in zip(outs, self.jobs, strict=True):
            job.arguments.overrides["out"] = _spelt("out", out)
        if "hydra.sweep.dir" not in self.first.hydra_keys and not any(map(is_url, outs)):
            self.folder = os.path.commonpath([Path(out).expanduser().absolute().parent for out in outs])
        if Path(self.folder, "run.json").exists():
            raise UserError(f"{self.folder} holds a run, and a sweep needs a folder for its runs. Choose another out.")
