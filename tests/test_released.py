"""What earlier releases offered and stored still works."""

import sys

import pytest

from support.commands import REPOSITORY, execute

pytestmark = pytest.mark.slow

CHECK = REPOSITORY.parent / "shared/released/check.py"


def test_every_releases_keys_files_and_python_interface_still_work():
    if not CHECK.exists():
        pytest.skip("needs the releases' stored files, which are not part of the repository")
    assert "still work" in execute([sys.executable, CHECK]).stdout
