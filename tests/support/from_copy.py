"""Runs a command, or a script, on the copy of the package that lies in the folder given first."""

import runpy
import sys

folder, *sys.argv = sys.argv[1:]
sys.path.insert(0, folder)
for name in [name for name in sys.modules if name.partition(".")[0] == "bertforge"]:
    del sys.modules[name]  # the fork server's
if sys.argv[0] == "bertforge":
    runpy.run_module("bertforge.cli", run_name="__main__")
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
