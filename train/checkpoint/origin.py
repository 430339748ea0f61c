"""Where a model comes from: its command, recipe, versions and the models before it. None of it names a local path."""

import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from bertforge.files.hub import ModelSource
from bertforge.files.text import read_json
from bertforge.train.hardware import version_of, versions
from bertforge.train.invocation import Invocation

RECORD = "bertforge.json"  # in an exported model
_OF_AN_ANCESTOR = ("link", "hub_name", "command", "steps", "tokens")

Origin = dict[str, Any]


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), **versions()}
    found |= {name: version_of(name) for name in ("deepspeed", "tokenizers")}
    # One version number covers many commits. pip notes the commit of an install from git.
    for package in metadata.distributions(name="bertforge"):
        if commit := json.loads(package.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id"):
            found["bertforge"] += f"+{commit[:7]}"
            break
    return found


def record_of(state: dict[str, Any]) -> Origin:
    """Of a checkpoint, from its state.json."""
    return state.get("origin", {}) | {"steps": state["step"], "tokens": state["tokens"]}


def _hub_name(name: str) -> str | None:
    return None if Path(name).expanduser().is_dir() else name


def lineage(source: ModelSource) -> list[Origin]:
    """The models that lead up to `source`, oldest first, and then itself. Each has the key that linked it on."""
    record: Origin = {}
    if _hub_name(source.name):
        record = {"hub_name": source.name}
    elif path := source.find(RECORD):
        record = read_json(path)
    elif path := source.find("state.json"):
        record = record_of(read_json(path))
    earlier = [one for one in record.get("lineage") or [] if isinstance(one, dict)]
    return [{key: one.get(key) for key in _OF_AN_ANCESTOR} for one in (*earlier, record | {"link": source.setting})]


def new_origin(invocation: Invocation | None, parent: ModelSource | None, teacher: str | None) -> Origin:
    said = {"command": invocation and invocation.public, "recipe": invocation and invocation.recipe}
    if teacher:
        said["teacher"] = _hub_name(teacher)
    return with_these_versions(said | {"lineage": lineage(parent) if parent else [], "versions": {}})


def with_these_versions(origin: Origin) -> Origin:
    """A package has several if the run was resumed after an upgrade."""
    known = origin["versions"]
    return origin | {
        "versions": {name: [*dict.fromkeys([*known.get(name, []), now])] for name, now in _versions().items()}
    }
