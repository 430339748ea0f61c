"""`bertforge study`: checks the study of the objectives, lists its jobs for slurm/study.sh, or writes its results."""

import shlex

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.train.commands import report
from bertforge.train.commands.study_checks import Compose, jobs_left
from bertforge.train.settings import ReportSettings
from bertforge.train.study.jobs import Job, Study
from bertforge.train.study.settings import StudySettings
from bertforge.train.study.table import as_markdown, model_result

_ENTRIES = ("pretrain", "glue", "logs", "results.md", "results.json", "report.html")


def _write_results(study: Study) -> None:
    results = {model: model_result(study, model) for model in study.models}
    outputs.write_json(study.path / "results.json", results)
    outputs.write_text(study.path / "results.md", table := as_markdown(study, results))
    print(table, flush=True)
    runs = [str(study.run_of(objective)) for objective in study.settings.objectives]
    report.run(ReportSettings(runs, str(study.path / "report.html"), "gpu_hours"))


def _print_for_the_script(study: Study, jobs: list[Job]) -> None:
    """As calls of the functions in slurm/study.sh."""
    calls = [["study_begin", str(study.path.resolve())]]
    calls += [["study_job", job.name, job.after or "", job.command, *job.words] for job in jobs]
    lines = list(map(shlex.join, calls))
    if any("\n" in line for line in lines):
        raise UserError("a path or a key of the study has a line break in it. Use one without.")
    print(*lines, sep="\n")


def run(settings: StudySettings, compose: Compose) -> None:
    study = Study(settings)
    outputs.require_only(study.path, _ENTRIES)
    if settings.action == "table":
        _write_results(study)
        return
    jobs = jobs_left(study, compose)
    if settings.action == "check":
        left = "\n".join(shlex.join(["bertforge", job.command, *job.words]) for job in jobs)
        print(left or "every job is done. For the results, add action=table.")
    elif jobs:
        _print_for_the_script(study, jobs)
    else:
        _write_results(study)
