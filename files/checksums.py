"""A checkpoint's checksums. They are checked here, below `train/`, because every command may be given a checkpoint."""

import json
import zlib
from collections.abc import Container
from pathlib import Path

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.stores import is_url
from bertforge.files.text import read_json

FORMAT_VERSION = 1
STATE = "state.json"
_MOMENTS = ("exp_avg.safetensors", "exp_avg_sq.safetensors")


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def find_damage(checkpoint: Path, may_lack: Container[str] = ()) -> str | None:
    try:
        state = read_json(checkpoint / STATE)
    except (UserError, FileNotFoundError):
        state = {}
    if state.pop("own_crc32", None) != zlib.crc32(json.dumps(state).encode()):
        return f"{checkpoint / STATE} is missing or damaged"
    if (version := state.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{checkpoint}: checkpoint format {version}, but this release reads 1. Upgrade Bertforge.")
    for name, checksum in state["crc32"].items():
        path = checkpoint / name
        is_sound = checksum_of(path) == checksum if path.is_file() else name in may_lack
        if not is_sound:
            return f"{path} is missing or does not match its checksum"
    return None


def require_sound(checkpoint: Path, may_lack: Container[str] = ()) -> None:
    if damage := find_damage(checkpoint, may_lack):
        raise UserError(f"{damage}. Name an earlier checkpoint.")


def _is_checkpoint(folder: Path) -> bool:
    """Either sign will do, as the other may be what is damaged. Another trainer's model may have a state.json too."""
    state = folder / STATE
    return (folder / _MOMENTS[0]).exists() or (state.is_file() and b"crc32" in state.read_bytes())


def checked_source(name: str, setting: str, allow_pickle: bool = False) -> ModelSource:
    """The model or tokenizer that the user named. If it is a checkpoint, all its files are read, so call this once."""
    source, path = ModelSource(name, setting, allow_pickle), Path(name).expanduser()
    if is_url(name):  # only tokenizers are taken from a store
        return source
    folder = path.parent if path.is_file() else path
    if _is_checkpoint(folder):
        require_sound(folder, may_lack=_MOMENTS)  # only a resume needs them, so people delete them for the space
    elif not (path / "config.json").exists() and not (path / "model").exists():
        saved = sorted(state.parent for state in [*path.glob(f"checkpoints/step-*/{STATE}"), *path.glob(f"*/{STATE}")])
        if saved := [one for one in saved if one.name.removeprefix("step-").isdecimal()]:
            raise UserError(f"{source} holds no finished model. Name a checkpoint, such as {setting}={saved[-1]}.")
        if (path / "run.json").exists():
            raise UserError(f"{source} is a run with no model or checkpoint yet. Let it train for longer first.")
    return source
