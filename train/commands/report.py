"""`bertforge report`: runs as one HTML page that needs no network and no script."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from bertforge.files import keys, outputs
from bertforge.files.errors import UserError
from bertforge.files.keys import flatten
from bertforge.files.text import read_json
from bertforge.train.checkpoint.checkpoints import list_checkpoints, step_of
from bertforge.train.monitor.history import History, series
from bertforge.train.monitor.metrics import Row
from bertforge.train.monitor.page import render_page, status
from bertforge.train.monitor.verdict.judge import judge
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import FinetuneSettings, PretrainSettings, ReportSettings

log = logging.getLogger(__name__)

_OPENING = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="bertforge report">'
_AS_GIVEN = ("data", "init", "resume_from", "teacher", "objective")  # run.json has these in another form
_DEEPEST = 4  # a sweep of task=glue with several seeds has its runs three folders down


def _in_natural_order(path: Path) -> list[str | float]:
    """So that seed-10 follows seed-9, and lr=0.01 follows lr=1e-05."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", path.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _runs_in(path: Path, depth: int = 0) -> Iterator[Path]:
    if (path / "run.json").is_file():
        yield path
    elif depth < _DEEPEST:
        for child in sorted(path.glob("[!.]*/"), key=_in_natural_order):
            yield from _runs_in(child, depth + 1)


def _find_runs(given: list[str]) -> dict[Path, str]:
    """Each run once, with a name that no other has. A folder of runs stands for them all."""
    found: dict[Path, tuple[Path, str]] = {}
    for top in (Path(name).expanduser() for name in given):
        if not (paths := list(_runs_in(top))):
            raise UserError(f"{top} is not a run, and holds none. Name the out of `pretrain` or `finetune`.")
        for path in paths:
            name = path.relative_to(top)
            if path == top or len(given) > 1:
                name = top.resolve().name / name
            found.setdefault(path.resolve(), (path, str(name)))
    names = [name for _, name in found.values()]
    return {path: name if names.count(name) == 1 else str(path) for path, name in found.values()}


def _resolved_settings(config: Row, record: Row) -> Row:
    """A key that is newer than the run has its default, and what the plan worked out takes the place of a null."""
    defaults = FinetuneSettings() if "task" in config else PretrainSettings()
    settings = {name: value for name, _, value in keys.walk(defaults) if value not in (keys.REQUIRED, {})}
    settings |= flatten(config)
    job = record.get("job", {})
    settings |= {name: value for name, value in job.items() if name not in _AS_GIVEN}
    if "teacher" in job:  # as with shards, the path does not tell whether it is the same one
        settings["teacher_checksum"] = job["teacher"].split()[-1]
    if "task" in config:
        settings.pop("model.dropout", None)  # a fine-tune's key for it is dropout
    origin = record.get("origin", {})
    return ({"recipe": origin["recipe"]} if "recipe" in origin and "task" not in config else {}) | settings


def _read_run(path: Path, name: str) -> History:
    folder = RunFolder(str(path))
    _, config = folder.read_record()
    record, scores = read_json(path / "run.json"), path / "scores.json"
    return History(
        name,
        folder.metrics.read(),
        folder.events.read(),
        _resolved_settings(config or {}, record),
        tuple(record.get("job", {}).get("data", "").split()),
        folder.steps_before_phase_2(),
        tuple(map(step_of, list_checkpoints(folder.checkpoints))),
        read_json(scores) if scores.is_file() and "task" in (config or {}) else None,
        folder.is_finished,
    )


def run(settings: ReportSettings) -> None:
    names = _find_runs(settings.runs)
    runs = [_read_run(path, name) for path, name in names.items()]
    trained = [one.training for one in runs if one.training]
    if trained and not any(series(rows, settings.axis) for rows in trained):
        raise UserError(f"axis={settings.axis}: none of these runs has recorded it. Use axis=tokens or axis=step.")
    # In the first run, and not beside it: `finetune` resumes only a folder of runs that holds nothing else.
    out = Path(settings.out).expanduser() if settings.out else next(iter(names))
    out = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    if out.exists() and not out.read_bytes().startswith(_OPENING.encode()):
        raise UserError(f"{out} exists, and is no earlier report. Choose another out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    outputs.write_text(out, render_page(runs, settings.axis))
    for one in runs:
        log.info("%s (%s): %s", one.name, status(one), " ".join(finding.text for finding in judge(one)))
    print(out)
