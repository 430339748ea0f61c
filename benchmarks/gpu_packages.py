"""Gets DeepSpeed and Hydra onto a GPU machine for `make gpu-check`, without touching its own packages.

usage: python -m benchmarks.gpu_packages download PYTHON_VERSION | install
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

WHEELS, PACKAGES = Path("build/gpu-wheels"), Path("build/gpu-packages")
# Package -> module. Each is taken without its dependencies, or pip would fetch another torch.
_PURE_PYTHON = {"deepspeed": "deepspeed", "antlr4-python3-runtime": "antlr4"}  # published only as source
_BINARY = {
    "hydra-core": "hydra", "omegaconf": "omegaconf", "hjson": "hjson", "einops": "einops", "msgpack": "msgpack",
    "psutil": "psutil", "py-cpuinfo": "cpuinfo", "pydantic": "pydantic", "pydantic_core": "pydantic_core",
    "annotated-types": "annotated_types", "typing-inspection": "typing_inspection",
}  # fmt: skip


def _pip(*arguments: object) -> int:
    pins = ["--quiet", "--no-deps", "--constraint=requirements.txt"]
    return subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *pins]).returncode


def download(python_version: str) -> int:
    target = [f"--python-version={python_version}", "--only-binary=:all:"]
    return _pip("wheel", f"--wheel-dir={WHEELS}", *_PURE_PYTHON) or _pip(
        "download", f"--dest={WHEELS}", *target, *_BINARY
    )


def install() -> int:
    """Only what is missing: from the wheels if they are here, else from the index."""
    modules = _PURE_PYTHON | _BINARY | {"pyarrow": "pyarrow"}
    missing = [package for package, module in modules.items() if importlib.util.find_spec(module) is None]
    source = ["--no-index", f"--find-links={WHEELS}"] if WHEELS.is_dir() else ["--retries=0", "--timeout=5"]
    if missing and _pip("install", f"--target={PACKAGES}", *source, *missing):
        print(f"warning: could not install {', '.join(missing)}. See `make gpu-wheels`.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(download(sys.argv[2]) if sys.argv[1] == "download" else install())
