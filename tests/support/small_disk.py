"""Runs a command with a file system of so many kilobytes at ./disk, which only it sees. Keeps a copy of disk/run.

usage: small_disk.py KILOBYTES COMMAND key=value ...
"""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys

CLONE_NEWNS = 0x20000

kilobytes = sys.argv.pop(1)
assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
subprocess.run(["mount", "--make-rprivate", "/"], check=True)
subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={kilobytes}k", "none", "disk"], check=True)
if os.fork() == 0:  # the command ends its process without returning
    runpy.run_module("bertforge.cli", run_name="__main__")
_, status = os.wait()
shutil.copytree("disk/run", kilobytes, symlinks=True)
sys.exit(os.waitstatus_to_exitcode(status))
