"""The keys in `by_size` get their values once, at a run's first start. A resume keeps them, and so does a branch."""

import copy
from typing import Any

from bertforge.train.checkpoint.checkpoints import find_checkpoint, read_state
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import PretrainSettings
from bertforge.train.width_rule import values_at_width


def _values(settings: PretrainSettings, width: int) -> dict[str, Any]:
    values, folder = values_at_width(settings, width), RunFolder(settings.out)
    if not values:
        return {}
    if folder.has_begun:
        stored = folder.sized_values()
        return {} if stored is None else {key: stored.get(key, values[key]) for key in values}
    if not settings.resume_from:
        return values
    parent = read_state(find_checkpoint(settings.resume_from, "resume_from"))["job"]
    batch_size = parent["batch_size"] if "batch_size" in values else settings.batch_size
    if_absent = {"mask_rate_end": None, "phase2.batch_size": max(1, batch_size // 4)}
    return {key: (if_absent | parent)[key] for key in values}


def sized_settings(settings: PretrainSettings, width: int) -> PretrainSettings:
    sized = copy.deepcopy(settings)
    for key, value in _values(settings, width).items():
        section, _, name = key.rpartition(".")
        setattr(getattr(sized, section) if section else sized, name, value)
    return sized
