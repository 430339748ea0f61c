"""Runs a module with a pretend GPU. Needs g++.

usage: python -m benchmarks.pretend_cuda MODULE [ARGUMENT ...]

Its C++ part takes seconds to build. Processes that have the same folder in PRETEND_CUDA_BUILD build it only once.
"""

import ctypes
import importlib.util
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from bertforge.files.processes import collect_garbage_less_often


def _build(library: Path) -> None:
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    torch_folder = Path(spec.origin).parent
    source, unfinished = Path(__file__).with_name("registration.cpp"), library.with_suffix(".partial")
    linking = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include"]
    subprocess.run(["g++", *options, str(source), "-o", str(unfinished), *linking], check=True)
    unfinished.rename(library)


def register_the_device() -> None:
    """Before torch is imported, since it looks for CUDA's hooks only once."""
    with tempfile.TemporaryDirectory() as own_folder:
        library = Path(os.environ.get("PRETEND_CUDA_BUILD", own_folder), "registration.so")
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _build(library)
        ctypes.CDLL(str(library))


if __name__ == "__main__":
    collect_garbage_less_often()
    register_the_device()
    from benchmarks.pretend_cuda.runtime import pretend

    sys.argv.pop(0)
    with pretend():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
