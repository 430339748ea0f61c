"""The tasks by name, and their files by their usual names."""

import re
from pathlib import Path

from bertforge.files.errors import UserError
from bertforge.files.tables.records import plain_name
from bertforge.model.config import Head
from bertforge.tasks.data.examples import Task
from bertforge.tasks.kinds.choice import ChoiceTask
from bertforge.tasks.kinds.glue import GLUE
from bertforge.tasks.kinds.sentences import SentenceTask
from bertforge.tasks.kinds.spans import SpanTask
from bertforge.tasks.kinds.tagging import TaggingTask
from bertforge.tasks.settings import TaskSettings

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "dev": {"dev", "val", "valid", "validation", "development", "testa"},
    "test": {"test", "testb"},
}


def make_task(name: str, settings: TaskSettings, group_column: str | None = None, tuned: Head | None = None) -> Task:
    if group_column and name not in ("classify", "regress", *GLUE):
        raise UserError(f"group={group_column} has no effect on task={name}. Leave it out, and name a file with dev=.")
    if name == "ner":
        return TaggingTask(settings)
    if name == "squad":
        return SpanTask(settings)
    return ChoiceTask(settings) if name == "choice" else SentenceTask(name, settings, group_column, tuned or Head())


def existing(setting: str, given: str | None) -> Path:
    if not given:
        raise UserError(f"{setting} has no value. Set {setting}=... (the task's file or folder).")
    if not (path := Path(given).expanduser()).exists():
        raise UserError(f"{setting}={given}: no such file or folder. Name the task's file or folder.")
    return path


def glue_folder(data: Path, name: str) -> Path | None:
    """The task's own folder within that of all the tasks."""
    folders = sorted(path for path in data.glob("*") if path.is_dir()) if name in GLUE else []
    return next((folder for folder in folders if plain_name(folder.name) == name), None)


def find_split(folder: Path, split: str, mismatched: bool = False) -> Path | None:
    def words(path: Path) -> set[str]:
        return set(re.split(r"[^a-z]+", path.name.lower()))

    found = [
        path
        for path in sorted(folder.glob("[!.]*"))
        if path.is_file() and words(path) & _SPLIT_WORDS[split] and ("mismatched" in words(path)) == mismatched
    ]
    found = [path for path in found if path.name.lower().partition(".")[0] in _SPLIT_WORDS[split]] or found
    if len(found) > 1:
        setting = "dev" if split == "dev" else "data"
        raise UserError(
            f"{folder} has several {split} files: {found[0].name}, {found[1].name}. Name one with {setting}=."
        )
    return found[0] if found else None


def split_file(data: Path, name: str, splits: tuple[str, ...]) -> Path:
    """`data` if it is a file, and else its file of the first of the splits that it has."""
    if not data.is_dir():
        return data
    folder = glue_folder(data, name) or data
    if path := next((path for split in splits if (path := find_split(folder, split))), None):
        return path
    raise UserError(f"data={folder} has no {' or '.join(splits)} file under a usual name. Name the file itself.")
