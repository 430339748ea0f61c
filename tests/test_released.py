"""What earlier releases offered and stored still works."""

import runpy
import subprocess

import pytest

from support.commands import REPOSITORY, bertforge

pytestmark = pytest.mark.slow

CHECK = REPOSITORY.parent / "shared/released/check.py"


def test_every_releases_keys_files_and_python_interface_still_work(monkeypatch, capsys):
    if not CHECK.exists():
        pytest.skip("needs the releases' stored files, which are not part of the repository")

    def run_forked(command, *, run=subprocess.run, **options):
        if str(command[0]).endswith("/bertforge"):
            return bertforge(*command[1:], cwd=options["cwd"])
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", run_forked)
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(CHECK))
    assert "still work" in capsys.readouterr().out and not ending.value.code
