"""`bertforge report`: runs as one HTML page that needs no network and no script."""

import logging
from pathlib import Path

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.train.monitor.page import COLOURS, Run, render_page
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import ReportSettings

log = logging.getLogger(__name__)

_OPENING = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="bertforge report">'


def run(settings: ReportSettings) -> None:
    folders = [RunFolder(name) for name in settings.runs]
    names = [folder.path.resolve().name for folder in folders]
    runs = []
    for index, (folder, name) in enumerate(zip(folders, names, strict=True)):
        folder.read_record()
        label = name if names.count(name) == 1 else str(folder.path)
        colour = COLOURS[index % len(COLOURS)]
        rows, events = folder.metrics.read(), folder.events.read()
        runs.append(Run(label, colour, rows, events, folder.is_finished, folder.steps_before_phase_2()))
    out = Path(settings.out).expanduser() if settings.out else folders[0].path
    out = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    if out.exists() and not out.read_bytes().startswith(_OPENING.encode()):
        raise UserError(f"{out} exists, and is no earlier report. Choose another out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    outputs.write_text(out, render_page(runs))
    for one in runs:
        log.info("%s: %s", one.name, " ".join(finding.text for finding in one.findings))
    print(out)
