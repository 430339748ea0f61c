import json
import os
import subprocess
import sys
import time

import pytest

from bertforge.files import locks
from bertforge.files.errors import UserError

HOLD_AND_DIE = """
import os, pathlib, socket, sys
from bertforge.files import locks
locks.RENEW_SECONDS, locks.EXPIRY_SECONDS = 0.02, 1.0
with locks.exclusive(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


@pytest.fixture(autouse=True)
def short_leases(monkeypatch, caplog):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 1.0)
    caplog.set_level("INFO", "bertforge")


def leave_a_dead_lease(out, elsewhere):
    subprocess.run([sys.executable, "-c", HOLD_AND_DIE, out], env=os.environ | {"SLURM_JOB_ID": "7"}, check=True)
    if elsewhere:
        lease = out / locks.LEASE
        lease.write_text(lease.read_text().replace("host=", "host=other-"))


def test_a_live_job_keeps_a_second_out_and_leaves_nothing_behind(tmp_path):
    with locks.exclusive(tmp_path) as check:
        with pytest.raises(UserError, match=rf"another job \(process {os.getpid()} on "), locks.exclusive(tmp_path):
            pass
        check()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("elsewhere", "requeued_job", "age", "waits"),
    [
        (False, None, 0, False),
        (True, None, 0, True),
        (True, "7", 0, False),
        (True, "8", 0, True),
        (True, None, 99, False),
    ],
    ids=["this machine", "another", "our own requeue", "another job's requeue", "long dead"],
)
def test_a_dead_jobs_lease_is_taken_over(elsewhere, requeued_job, age, waits, tmp_path, monkeypatch, caplog):
    leave_a_dead_lease(tmp_path, elsewhere)
    os.utime(tmp_path / locks.LEASE, (0, time.time() - age))
    if requeued_job:
        monkeypatch.setenv("SLURM_JOB_ID", requeued_job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with locks.exclusive(tmp_path):
        assert f"pid={os.getpid()}\n" in (tmp_path / locks.LEASE).read_text()
    assert ("waiting" in caplog.text) == waits


@pytest.mark.parametrize("lease", [json.dumps({"host": "elsewhere", "pid": 1}), '{"ho'], ids=["first release's", "cut"])
def test_a_lease_in_another_form_is_taken_over(lease, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 30.0)
    (tmp_path / locks.LEASE).write_text(lease)
    with locks.exclusive(tmp_path):
        assert f"pid={os.getpid()}\n" in (tmp_path / locks.LEASE).read_text()


def test_a_job_that_lost_its_lease_finds_out_before_it_writes(tmp_path):
    with locks.exclusive(tmp_path) as check:
        (tmp_path / locks.LEASE).unlink()
        leave_a_dead_lease(tmp_path, elsewhere=True)
        with pytest.raises(UserError, match="on other-"):
            check()
    assert (tmp_path / locks.LEASE).exists()
