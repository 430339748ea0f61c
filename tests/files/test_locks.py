import errno
import fcntl
import json

import pytest

from bertforge.files import locks
from bertforge.files.errors import UserError


@pytest.fixture(params=["with flock", "without"], autouse=True)
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "as on Lustre mounted without flock")

    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 1.0)
    if request.param == "without":
        monkeypatch.setattr(fcntl, "flock", unsupported)


def test_a_live_job_keeps_a_second_out_and_leaves_nothing_behind(tmp_path):
    with locks.exclusive(tmp_path) as still_held:
        with pytest.raises(UserError, match=r"another job \(process \d+ on "), locks.exclusive(tmp_path):
            pass
        still_held()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lease", [json.dumps({"host": "elsewhere", "pid": 1}), '{"ho'])
def test_a_dead_jobs_lease_is_taken_over(lease, tmp_path):
    (tmp_path / locks.LEASE).write_text(lease)
    with locks.exclusive(tmp_path):
        assert "token" in (tmp_path / locks.LEASE).read_text()


def test_a_job_that_lost_its_lease_finds_out_before_it_writes(tmp_path):
    with locks.exclusive(tmp_path) as still_held:
        (tmp_path / locks.LEASE).write_text(json.dumps({"host": "elsewhere", "pid": 1}))
        with pytest.raises(UserError, match="on elsewhere"):
            still_held()
    assert (tmp_path / locks.LEASE).exists()
