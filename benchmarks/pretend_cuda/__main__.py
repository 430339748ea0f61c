"""Runs a module with a pretend GPU. Needs g++.

usage: python -m benchmarks.pretend_cuda MODULE [ARGUMENT ...]
"""

import ctypes
import importlib.util
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from bertforge.files.processes import collect_garbage_less_often


def register_the_device() -> None:
    """Before torch is imported, since it looks for CUDA's hooks only once."""
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    torch_folder = Path(spec.origin).parent
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("registration.cpp"), f"{folder}/registration.so"
        linking = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include"]
        subprocess.run(["g++", *options, str(source), "-o", library, *linking], check=True)
        ctypes.CDLL(library)


if __name__ == "__main__":
    collect_garbage_less_often()
    register_the_device()
    from benchmarks.pretend_cuda.runtime import pretend

    sys.argv.pop(0)
    with pretend():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
