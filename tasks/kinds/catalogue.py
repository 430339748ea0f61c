"""The tasks by name, and their files by their usual names."""

import re
from pathlib import Path
from typing import NamedTuple

from bertforge.files.errors import UserError
from bertforge.files.tables.columnar import detect_columnar
from bertforge.files.tables.formats import text_table
from bertforge.files.tables.json_records import detect_json
from bertforge.files.tables.records import SPLIT_WORDS, TableOptions, listed, plain_name, split_named, table_name
from bertforge.files.text import TextFile
from bertforge.model.config import Head
from bertforge.tasks.data.examples import Dataset, Task
from bertforge.tasks.data.rows import check_stride
from bertforge.tasks.data.sample import refuse_keys
from bertforge.tasks.kinds.choice import ChoiceTask
from bertforge.tasks.kinds.classes import ClassTask
from bertforge.tasks.kinds.glue import GLUE
from bertforge.tasks.kinds.multilabel import MultilabelTask
from bertforge.tasks.kinds.regression import NumberTask
from bertforge.tasks.kinds.spans import SpanTask
from bertforge.tasks.kinds.tagging import TaggingTask
from bertforge.tasks.settings import TaskSettings

LABEL_KEYS = ("label_names", "missing_labels", "decimal", "answers_from")
# Of those, the ones that each task obeys. Any other is like classify.
_OBEYED = {
    "regress": ("missing_labels", "decimal"),
    "stsb": ("missing_labels", "decimal"),
    "ner": ("label_names",),
    "squad": (),
    "choice": ("missing_labels", "answers_from"),
}


class Split(NamedTuple):
    path: Path
    part: str | None = None  # its list in a JSON document that holds several splits

    def __str__(self) -> str:
        return table_name(self.path, self.part)

    def read(self, task: Task, labelled: bool = True) -> Dataset:
        return task.read(self.path, labelled, self.part)


def make_task(name: str, settings: TaskSettings, group_column: str | None = None, tuned: Head | None = None) -> Task:
    if group_column and name in ("ner", "squad", "choice"):
        raise UserError(f"group={group_column} has no effect on task={name}. Leave it out, and name a file with dev=.")
    obeyed, tuned = _OBEYED.get(name, ("label_names", "missing_labels")), tuned or Head()
    refuse_keys(settings, [key for key in LABEL_KEYS if key not in obeyed], f"task={name}")
    if name == "ner":
        refuse_keys(settings, ["pair_column"], "task=ner")
        return TaggingTask(settings, tuned)
    if name == "squad":
        return SpanTask(settings)
    if name == "choice":
        return ChoiceTask(settings)
    if name == "multilabel":
        return MultilabelTask(name, settings, group_column, tuned)
    return (NumberTask if name in ("stsb", "regress") else ClassTask)(name, settings, group_column, tuned)


def check_windows(settings: TaskSettings, head: Head) -> None:
    """Tags and spans always come from windows, and a choice never does."""
    has_windows = head.windows if head.kind in ("sequence", "cnn") else head.kind != "choice"
    if settings.windows not in (None, has_windows):
        refuse_keys(settings, ["windows"], f"task={head.task}")
    if not has_windows:
        refuse_keys(settings, ["stride"], f"task={head.task}{'' if head.kind == 'choice' else ' without windows=true'}")
    check_stride(settings.stride, head.max_len)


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
        if path.is_file() and words(path) & SPLIT_WORDS[split] and ("mismatched" in words(path)) == mismatched
    ]
    found = [path for path in found if path.name.lower().partition(".")[0] in SPLIT_WORDS[split]] or found
    if len(found) > 1:
        setting = "dev" if split == "dev" else "data"
        raise UserError(
            f"{folder} has several {split} files: {found[0].name}, {found[1].name}. Name one with {setting}=."
        )
    return found[0] if found else None


def splits_within(path: Path, encoding: str) -> dict[str, Split]:
    """By train, dev or test, the lists of a JSON document that have such names."""
    if detect_columnar(path) or detect_json(file := TextFile(path, encoding)) != "json":
        return {}
    parts = text_table(file, "json", TableOptions()).parts
    named = {split: part for part in parts if (split := split_named(part))}
    if named and len(named) < len(parts):
        raise UserError(f"{path}: its lists {listed(parts)} are not one of each split. Save each as a file of its own.")
    return {split: Split(path, part) for split, part in named.items()} if len(parts) > 1 else {}


def split_file(data: Path, name: str, splits: tuple[str, ...], encoding: str = "auto") -> Split:
    """Of a folder, or of a JSON document with several splits, the first of `splits` that it has. Else `data` itself."""
    if not data.is_dir():
        if (within := splits_within(data, encoding)) and not within.keys() & splits:
            raise UserError(f"{data} has no {' or '.join(splits)} list, only {listed(within)}. Name another file.")
        return next((within[split] for split in splits if split in within), Split(data))
    folder = glue_folder(data, name) or data
    if path := next((path for split in splits if (path := find_split(folder, split))), None):
        return Split(path)
    raise UserError(f"data={folder} has no {' or '.join(splits)} file under a usual name. Name the file itself.")
