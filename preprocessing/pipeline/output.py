"""What a job finds in `out`, and what it leaves there. The manifest is written last, and marks a set as finished.

On a disk, shards are built in a temporary folder and renamed. A store has no rename, so they are written in place.
"""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertforge.files import keys, outputs, stores
from bertforge.files.errors import UserError
from bertforge.files.stores import Location
from bertforge.preprocessing.execution.scratch import open_scratch, was_interrupted
from bertforge.preprocessing.pipeline.job import Job, Request
from bertforge.preprocessing.shards.format import (
    MANIFEST,
    SPLITS,
    ShardEntry,
    ShardSet,
    finished_folders,
    write_manifest,
)
from bertforge.preprocessing.tokenizer.encoding import Tokenizer

REPORT, DROPPED = "report.txt", "dropped"
_SET_FOLDERS = (*SPLITS, "tokenizer")


@dataclass(frozen=True)
class Summary:
    """All that is published about the corpus."""

    report: str
    statistics: dict[str, Any]
    dropped: dict[str, str]  # the samples' files, by name


def different_job(out: Location, difference: str) -> UserError:
    return UserError(f"out={out} holds the shards of a different job: {difference}. Choose another out, or delete it.")


def set_folder(request: Request, seq_len: int) -> Location:
    return request.out if len(request.settings.seq_len) == 1 else request.out / str(seq_len)


def building_folder(job: Job, seq_len: int) -> Location:
    return set_folder(job.request, seq_len) if stores.is_remote(job.request.out) else job.scratch.built / str(seq_len)


def _leftovers(out: Location) -> list[str] | None:
    """What an interrupted job left in an `out` with no finished set. None if there is anything else."""
    entries = outputs.visible_entries(out)
    for name in entries:
        is_set = name.isdecimal() and stores.is_remote(out) and set(stores.names_in(out / name)) <= {*_SET_FOLDERS}
        if not (is_set or name in (*_SET_FOLDERS, REPORT, DROPPED)):
            return None
    return entries if was_interrupted(out) else None


def _remove_leftovers(out: Location) -> None:
    if not finished_folders(out):
        for name in _leftovers(out) or ():
            (stores.remove if name == REPORT else stores.remove_tree)(out / name)


def _difference(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """Names a filter's keys only where both jobs have the same filters."""
    names = [[name for name, _ in content.get("filters", [])] for content in (stored, wanted)]
    if names[0] != names[1]:
        return f"the filters are {names[0]} there and {names[1]} here"
    there, here = (content | dict(content.get("filters", [])) | {"filters": None} for content in (stored, wanted))
    return keys.differences(keys.flatten(there), keys.flatten(here))


def _finished_sets(request: Request) -> list[ShardSet]:
    """What this same job has already written to `out`. Anything else there is an error."""
    out, lengths = request.out, request.settings.seq_len
    finished = [ShardSet(folder) for folder in finished_folders(out)]
    if not finished and _leftovers(out) is None:
        outputs.require_empty(out)
    for found in finished:
        if found.seq_len not in lengths or found.folder != set_folder(request, found.seq_len):
            raise different_job(out, f"seq_len is {[one.seq_len for one in finished]} there and {lengths} here")
        if difference := _difference(found.settings, request.content(found.seq_len)):
            raise different_job(out, difference)
        if found.tokenizer.fingerprint != request.tokenizer.fingerprint:
            raise different_job(out, "they were made with another tokenizer")
    return finished


def open_job(request: Request, workers: int) -> Job:
    finished = {found.seq_len: found.manifest["corpus"]["fingerprint"] for found in _finished_sets(request)}
    scratch = open_scratch(request.out, request.settings.scratch, request.identity(), workers)
    if not scratch.is_resumed:
        _remove_leftovers(request.out)
    return Job(request, scratch, finished)


def abandon(job: Job) -> None:
    if job.scratch.is_ours():
        _remove_leftovers(job.request.out)
        job.scratch.remove()


def save_tokenizer(tokenizer: Tokenizer, folder: Location) -> None:
    """Its configuration comes last, and marks it as finished."""
    with tempfile.TemporaryDirectory() as name:
        tokenizer.save(Path(name))
        for file in sorted(Path(name).iterdir(), key=lambda file: file.name == "tokenizer_config.json"):
            stores.upload(file, folder / file.name)


def _keep_only_listed(folder: Location, entries: list[ShardEntry]) -> None:
    """The others are a killed worker's, or an earlier job's."""
    found = {f"{split}/{name}": size for split in SPLITS for name, size in stores.files_under(folder / split).items()}
    for entry in entries:
        if found.pop(entry.file, None) != entry.bytes:
            raise UserError(f"{folder / entry.file} was removed or changed while the job ran. Run the job again.")
    stores.remove(*(folder / name for name in found))


def _move(built: Path, target: Path) -> None:
    if not target.exists():
        built.rename(target)
        return
    for name in (*_SET_FOLDERS, MANIFEST):
        shutil.rmtree(target / name, ignore_errors=True)
        (built / name).rename(target / name)


def publish(job: Job, summary: Summary, shards: dict[int, dict[str, list[ShardEntry]]]) -> None:
    """`shards` is by length and split."""
    request, out = job.request, job.request.out
    for seq_len, entries in shards.items():
        built = building_folder(job, seq_len)
        _keep_only_listed(built, [entry for split in SPLITS for entry in entries[split]])
        save_tokenizer(request.tokenizer, built / "tokenizer")
    stores.write_bytes(out / REPORT, summary.report.encode())
    for name, text in summary.dropped.items():
        stores.make_folder(out / DROPPED)
        stores.write_bytes(out / DROPPED / name, text.encode())
    job.check_out_is_ours()
    if isinstance(out, Path):  # the shards are about to leave the folder in which the journal knows them
        job.scratch.forget()
    for seq_len, entries in shards.items():
        built, target = building_folder(job, seq_len), set_folder(request, seq_len)
        write_manifest(built, request.content(seq_len), request.tokenizer, summary.statistics, entries)
        if isinstance(built, Path) and isinstance(target, Path):
            _move(built, target)
