"""Gets DeepSpeed and Hydra onto a GPU machine for `gpu_check`, without touching its own packages.

usage: python -m benchmarks.gpu_packages PYTHON_VERSION    (downloads the wheels)
"""

import importlib
import importlib.machinery
import importlib.metadata
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
CODE_FOLDERS = ("files", "preprocessing", "kernels", "model", "tasks", "train", "cli", "conf")
WHEELS, PACKAGES = CHECKOUT / "build/gpu-wheels", CHECKOUT / "build/gpu-packages"
# Package -> module. Each is taken without its dependencies, or pip would fetch another torch.
_PURE_PYTHON = {"deepspeed": "deepspeed", "antlr4-python3-runtime": "antlr4"}  # published only as source
_BINARY = {
    "hydra-core": "hydra", "omegaconf": "omegaconf", "hjson": "hjson", "einops": "einops", "msgpack": "msgpack",
    "psutil": "psutil", "py-cpuinfo": "cpuinfo", "pydantic": "pydantic", "pydantic_core": "pydantic_core",
    "annotated-types": "annotated_types", "typing-inspection": "typing_inspection", "filelock": "filelock",
}  # fmt: skip


def _pip(*arguments: object) -> int:
    pins = ["--quiet", "--no-deps", f"--constraint={CHECKOUT}/requirements.txt"]
    return subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *pins]).returncode


def download(python_version: str) -> int:
    target = [f"--python-version={python_version}", "--only-binary=:all:"]
    return _pip("wheel", f"--wheel-dir={WHEELS}", *_PURE_PYTHON) or _pip(
        "download", f"--dest={WHEELS}", *target, *_BINARY
    )


def _missing(modules: dict[str, str]) -> list[str]:
    importlib.invalidate_caches()
    folders = [str(PACKAGES), *sys.path]
    missing = [
        name for name, module in modules.items() if not importlib.machinery.PathFinder.find_spec(module, folders)
    ]
    # torch brings a filelock, but one that may be too old to have leases.
    filelock = next(iter(importlib.metadata.distributions(name="filelock", path=folders)), None)
    if filelock and tuple(map(int, filelock.version.split(".")[:2])) < (4, 7):
        missing.append("filelock")
    return missing


def install_missing() -> str | None:
    """From the wheels if they are here, else from the index. Returns what to do if that leaves some missing."""
    source = ["--no-index", f"--find-links={WHEELS}"] if WHEELS.is_dir() else ["--retries=0", "--timeout=5"]
    if missing := _missing(_PURE_PYTHON | _BINARY):
        _pip("install", "--ignore-installed", f"--target={PACKAGES}", *source, *missing)
    if missing := _missing(_PURE_PYTHON | _BINARY):
        return (
            f"this Python lacks {', '.join(missing)}. On a machine with a network run `make gpu-wheels "
            f"GPU_PYTHON={sys.version_info.major}.{sys.version_info.minor}`, and copy build/gpu-wheels to here"
        )
    return None


if __name__ == "__main__":
    sys.exit(download(sys.argv[1]))
