import sys

import pytest

from support.commands import execute

# Stands in for a library's thread that asks for the GIL during the teardown, which happens only now and then.
ABORTS_IN_TEARDOWN = """
import atexit, os, sys
from bertforge.cli.main import main

class Aborter:
    def __del__(self, abort=os.abort):
        abort()

sys.aborter = Aborter()
code = main()
atexit.register(print, "handlers ran", end="")
sys.exit(code)
"""


@pytest.mark.parametrize(("argument", "code"), [("--help", 0), ("no-such-command", 1)])
def test_a_command_ends_after_its_exit_handlers_and_before_the_teardown(argument, code):
    result = execute([sys.executable, "-c", ABORTS_IN_TEARDOWN, argument], expect=code)
    assert result.stdout.endswith("handlers ran")
