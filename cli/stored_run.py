"""A run's config.yaml, as the start of a command's settings."""

import os
from pathlib import Path

import yaml

from bertforge.cli.config_files import Layer, escaped, explaining_faults
from bertforge.files.errors import UserError
from bertforge.files.keys import flatten
from bertforge.files.text import read_json
from bertforge.train.distributed.placement import launched_placement

_PATHS = ("data", "init", "resume_from", "teacher", "probe.data", "dev", "test")


def stored_layer(folder: Path, command: str) -> tuple[Layer, str | None]:
    """(the run's settings, the name of its recipe)"""
    path, record = folder / "config.yaml", read_json(folder / "run.json")
    with explaining_faults(str(path)):
        tree = yaml.safe_load(path.read_bytes())  # not by OmegaConf, as a "${" in it is plain text
    if not (isinstance(tree, dict) and "optimizer" in tree):
        raise UserError(f"{path} does not hold a run's settings. Give the keys that the run was started with.")
    values = flatten(tree)
    if (made_by := "finetune" if "task" in values else "pretrain") != command:
        raise UserError(f"{folder} is a run of `bertforge {made_by}`, not of {command}. Use that command.")
    values["out"] = str(folder)
    values["wandb.id"] = None  # run.json has it, and a repeat needs one of its own
    if "seeds" in values:
        values["seeds"] = 1  # each seed has a folder
    if launched_placement():
        values["nproc"] = None
    # Paths were typed in the folder where the run was last started, and this command may be typed in another.
    if (there := record.get("started_in", os.getcwd())) != os.getcwd():
        paths = {key: os.path.join(there, values[key]) for key in _PATHS if values.get(key)}
        values |= {key: path for key, path in paths.items() if os.path.exists(path)}
    return Layer({key: escaped(value) for key, value in values.items()}, str(path)), record.get("origin", {}).get(
        "recipe"
    )
