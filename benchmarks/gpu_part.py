"""One part of `gpu_check`, in a process of its own.

usage: python -m benchmarks.gpu_part MODULE.FUNCTION FOLDER FAMILY [--toy]
"""

import importlib
import importlib.util
import logging
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu_check import NO_GPU
from benchmarks.gpu_packages import CHECKOUT
from benchmarks.quick_interpreter import enable_quick_interpreter
from benchmarks.timing import Figures, Scale
from bertforge.files.processes import collect_garbage_less_often
from bertforge.kernels.selection.backend import load_triton


def tests(scale: Scale, figures: Figures) -> None:
    on_gpu = scale.device.type == "cuda"
    # Nearly all the time goes into compiling, which spreads over cores.
    workers = ["--numprocesses=8"] if on_gpu and importlib.util.find_spec("xdist") else []
    chosen = ["tests/kernels", "tests/model/test_step.py", "tests/model/test_fp8.py"]
    if not on_gpu:
        chosen = ["tests/kernels/test_gelu.py"]
    # Verbose and into the log, so that what was run before a time-out is on record.
    code = subprocess.run([sys.executable, "-m", "pytest", "-v", "--tb=short", *workers, *chosen], cwd=CHECKOUT)
    figures.record("passed", code.returncode == 0)
    sys.exit(code.returncode)


def main(function: str, folder: str, family: str, *options: str) -> None:
    collect_garbage_less_often()
    toy = "--toy" in options
    if not (toy or torch.cuda.is_available()):
        print(f"torch {torch.__version__} sees no GPU. To try the code on a CPU, add --toy")
        sys.exit(NO_GPU)
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    logging.getLogger("bertforge").setLevel(logging.INFO)
    scale, figures = Scale.of(family, toy), Figures(Path(folder))
    if scale.device.type == "cpu":
        enable_quick_interpreter()
    load_triton(scale.device)
    device = "toy sizes on a CPU" if toy else torch.cuda.get_device_name()
    triton = importlib.import_module("triton")
    versions = f"torch {torch.__version__}, triton {triton.__version__}"
    figures.record("machine", f"{family} on {device}, {scale.dtype}, {versions}")
    module, name = function.split(".")
    getattr(importlib.import_module(f"benchmarks.{module}"), name)(scale, figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
