"""Every GPU figure and test, the headline first, within 520 seconds. Writes gpu-check.json, and a plot.

Run it in the checkout with the machine's own Python: python3 -m benchmarks.gpu_check --out=FOLDER
Each part runs in a process of its own and stores each figure as it comes, so a crash or a slow compile loses only the
rest of that part. Parts that are run one after another into the same folder add up.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import gpu_packages, gpu_summary
from benchmarks.plot import bar_chart

# In order of worth: name -> (its function, whether it trains, its seconds). Seconds that a part leaves go to the next.
PARTS = {
    "pretrain": ("pretrain_speed.pretrain", True, 190),
    "fp8": ("pretrain_speed.pretrain_in_fp8", True, 70),
    "learning": ("gpu_learning.learning", True, 90),
    "products": ("kernel_speed.products", False, 25),
    "micro-step": ("step_speed.micro_step", False, 65),
    "kernels": ("kernel_speed.kernels", False, 30),
    "tests": ("gpu_part.tests", False, 50),
}
BUDGET_SECONDS = sum(seconds for _, _, seconds in PARTS.values())
NO_GPU = 77  # a part's exit code
_TOY_SECONDS = 600


def _environment(scratch: Path) -> dict[str, str]:
    """With this checkout as the package, installed or not, and one Triton cache for all parts and calls."""
    (scratch / "bertforge").mkdir()
    for folder in gpu_packages.CODE_FOLDERS:
        (scratch / "bertforge" / folder).symlink_to(gpu_packages.CHECKOUT / folder)
    (scratch / "benchmarks").symlink_to(gpu_packages.CHECKOUT / "benchmarks")
    paths = [str(scratch), str(gpu_packages.PACKAGES), *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = {"TRITON_CACHE_DIR": str(gpu_packages.CHECKOUT / "build/triton")}
    # A cache of its own for tuning, whose time and table are among the results.
    own = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "XDG_CACHE_HOME": str(scratch / "cache")}
    return defaults | dict(os.environ) | own


def _run_part(name: str, folder: Path, options: list[str], seconds: float, environment: dict[str, str]) -> str | None:
    """Returns what went wrong, if anything did."""
    function, trains, _ = PARTS[name]
    if trains and (problem := gpu_packages.install_missing()):
        return problem
    command = [sys.executable, "-P", "-m", "benchmarks.gpu_part", function, str(folder), *options]
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            code = process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            return f"not finished in {seconds:.0f} s; run it alone with --only={name}"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    last_line = (folder / "log.txt").read_text(errors="replace").strip().rpartition("\n")[2]
    if code == NO_GPU:
        sys.exit(f"error: {last_line}")
    return f"exit code {code}: {last_line} (see {folder / 'log.txt'})" if code else None


def _write_results(out: Path, plots: bool = False) -> list[str]:
    """Of every part that the folder holds. Returns the summary."""
    results: dict[str, dict[str, Any]] = {}
    for name in PARTS:
        for path in (out / name / "figures.json", out / name / "outcome.json"):
            if path.exists():
                results.setdefault(name, {}).update(json.loads(path.read_text()))
    machine = next((part["machine"] for part in results.values() if "machine" in part), "no device")
    summary = gpu_summary.summary(results)
    texts = {"gpu-check.json": json.dumps({"machine": machine, "summary": summary, "results": results}, indent=1)}
    if plots:
        texts["gpu-check.svg"] = bar_chart(f"Bertforge: {machine}", gpu_summary.panels(results))
    for name, text in texts.items():
        (out / f".{name}").write_text(text + "\n", encoding="utf-8")
        (out / f".{name}").replace(out / name)
    return summary


def main() -> int:
    started = time.monotonic()  # nothing slow has been imported
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", choices=("bert", "modernbert"), default="bert", help="whose Large is measured")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="give each family its own")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU; the figures mean nothing")
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part, with all the time")
    arguments = parser.parse_args()
    if not importlib.util.find_spec("torch"):
        sys.exit(f"error: {sys.executable} has no torch. Use a Python that has torch, triton and transformers.")
    options = [arguments.family, *["--toy"] * arguments.toy]
    chosen = [name for name in PARTS if name in (arguments.only or PARTS)]
    stretch, deadline = BUDGET_SECONDS / sum(PARTS[name][2] for name in chosen), started
    with tempfile.TemporaryDirectory() as scratch:
        environment = _environment(Path(scratch))
        for name in chosen:
            folder, begun = arguments.out.resolve() / name, time.monotonic()
            if folder.exists():  # an earlier attempt's figures may be the only ones to be had
                folder.rename(f"{folder}.{folder.stat().st_mtime_ns}")
            folder.mkdir(parents=True)
            deadline += _TOY_SECONDS if arguments.toy else stretch * PARTS[name][2]
            problem = _run_part(name, folder, options, deadline - begun, environment)
            outcome = {"seconds": round(time.monotonic() - begun)} | ({"error": problem} if problem else {})
            (folder / "outcome.json").write_text(json.dumps(outcome))
            _write_results(arguments.out)
            print(f"{name}: {outcome['seconds']} s", flush=True)
    summary = _write_results(arguments.out, plots=bool(importlib.util.find_spec("matplotlib")))
    print("\n".join(["", *summary, f"the results are in {arguments.out}"]))
    return any(line.startswith("FAILED") for line in summary)


if __name__ == "__main__":
    sys.exit(main())
