"""`make gpu-check`: the GPU tests and every GPU figure, in ten minutes. Writes gpu-check.json and gpu-check.svg.

Each section runs in a process of its own with a time limit, so a crash or a slow compile costs only that section.
"""

import argparse
import importlib
import importlib.metadata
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

import torch

from benchmarks.plot import bar_chart
from benchmarks.timing import Scale
from bertforge.files.outputs import write_json, write_text
from bertforge.kernels.backend import load_triton
from bertforge.kernels.self_check import check_kernels

# In order of worth: name -> (module, function, packages that it needs, most seconds).
SECTIONS = {
    "self-check": ("gpu_check", "self_check", (), 60),
    "tests": ("gpu_check", "tests", ("pytest",), 200),
    "pretrain": ("pretrain_speed", "pretrain", ("deepspeed", "hydra", "pyarrow", "tokenizers"), 180),
    "kernels": ("kernel_speed", "kernels", (), 90),
    "micro-step": ("step_speed", "micro_step", (), 240),
    "tiles": ("kernel_speed", "tile_sweep", (), 120),
}
_BUDGET_SECONDS = 570
_TOKEN_TARGETS = {128: 250_000, 512: 225_000}  # on an H100
_RATIO_TARGETS = {
    "micro-step": (1.3, ("transformers eager", "transformers compiled")),
    "attention": (1.0, ("flash",)),
    "LayerNorm": (1.0, ("compiled",)),
}


def self_check(scale: Scale) -> dict[str, Any]:
    verdicts = check_kernels(load_triton(scale.device), scale.config.workload(scale.dtype), scale.device)
    report: dict[str, Any] = {"verdicts": list(map(str, verdicts))}
    return report | ({"error": "a kernel failed its check"} if any(verdict.problem for verdict in verdicts) else {})


def tests(scale: Scale) -> dict[str, Any]:
    on_gpu = scale.device.type == "cuda"
    # Nearly all the time goes into compiling, which spreads over cores.
    workers = ["--numprocesses=8"] if on_gpu and importlib.util.find_spec("xdist") else []
    chosen = ["tests/kernels", "tests/model/test_step.py"] if on_gpu else ["tests/kernels/test_gelu.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *workers, *chosen], capture_output=True, text=True
    )
    report = {"summary": result.stdout.strip().rpartition("\n")[2]}
    return report | ({"error": (result.stdout + result.stderr)[-6000:]} if result.returncode else {})


def _run_section(name: str, toy: bool, seconds: float) -> dict[str, Any]:
    if missing := [package for package in SECTIONS[name][2] if importlib.util.find_spec(package) is None]:
        return {"skipped": f"needs {', '.join(missing)}"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.gpu_check", f"--section={name}", f"--out={folder}"]
        process = subprocess.Popen(command + ["--toy"] * toy, start_new_session=True)
        try:
            code = process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            return {"error": f"not finished in {seconds:.0f} s; run it alone with --only={name}"}
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return {"error": f"exit code {code}"} if code else json.loads(Path(folder, "section.json").read_text())


def _comparisons(results: dict[str, Any]) -> dict[str, dict[str, dict[str, float]]]:
    """Title -> rival -> figures, for the rivals that ran."""
    sections = [results.get(name, {}) for name in ("pretrain", "micro-step", "kernels")]
    return {
        title: {name: figures for name, figures in rivals.items() if "error" not in figures}
        for section in sections
        for title, rivals in section.items()
        if isinstance(rivals, dict)
    }


def summary(results: dict[str, Any]) -> list[str]:
    lines = []
    for title, rivals in _comparisons(results).items():
        kind, _, length = title.partition(" at ")
        if "bertforge" not in rivals:
            lines.append(f"FAILED {title}: our own code did not run; the JSON file says why")
        elif kind == "pretrain":
            target = f" (target on an H100: {_TOKEN_TARGETS[int(length)]:,})" if int(length) in _TOKEN_TARGETS else ""
            lines.append(f"HEADLINE {title}: {rivals['bertforge']['tokens_per_second']:,.0f} tokens/s{target}")
        elif times := [rivals[peer]["ms"] for peer in _RATIO_TARGETS[kind][1] if peer in rivals]:
            peers = " and ".join(peer for peer in _RATIO_TARGETS[kind][1] if peer in rivals)
            ratio = min(times) / rivals["bertforge"]["ms"]
            lines.append(
                f"{title}: {ratio:.2f} times the speed of the best of {peers} (target {_RATIO_TARGETS[kind][0]})"
            )
        else:
            lines.append(f"{title}: no peer ran")
    for title, timings in results.get("tiles", {}).items():
        if isinstance(timings, dict) and (shipped := next(iter(timings.values())).get("ms")):
            least, best = min((figures["ms"], tiles) for tiles, figures in timings.items() if "ms" in figures)
            lines.append(f"{title}: best is {best}, at {least / shipped:.2f} of the shipped tiles' time")
    for name, section in results.items():
        lines += [
            f"{label} {name}: {section[key]}"
            for key, label in (("error", "FAILED"), ("skipped", "skipped"))
            if key in section
        ]
    return lines


def _panels(results: dict[str, Any]) -> dict[str, dict[str, float]]:
    panels = {}
    for title, rivals in _comparisons(results).items():
        key, unit = (
            ("tokens_per_second", "tokens/s")
            if title.startswith(("pretrain", "micro"))
            else ("ms", "ms, less is better")
        )
        panels[f"{title} ({unit})"] = {name: figures[key] for name, figures in rivals.items()}
    return panels


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"))
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU; the figures mean nothing")
    parser.add_argument(
        "--only", choices=SECTIONS, action="append", help="run this section, with no time limit of its own"
    )
    parser.add_argument("--section", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        return f"error: torch {torch.__version__} sees no GPU. To try the code on a CPU: make gpu-check ARGS=--toy"
    scale = Scale.of(arguments.toy)
    if arguments.section:
        load_triton(scale.device)
        module, function, _, _ = SECTIONS[arguments.section]
        write_json(
            arguments.out / "section.json", getattr(importlib.import_module(f"benchmarks.{module}"), function)(scale)
        )
        return 0

    machine = "toy sizes on a CPU" if arguments.toy else torch.cuda.get_device_name()
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")}
    header = {"device": machine, "versions": versions, "dtype": str(scale.dtype), "token_slots": scale.tokens}
    arguments.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {}
    deadline = time.monotonic() + _BUDGET_SECONDS
    for name in arguments.only or SECTIONS:
        started = time.monotonic()
        seconds = deadline - started if arguments.only or arguments.toy else min(deadline - started, SECTIONS[name][3])
        results[name] = _run_section(name, arguments.toy, seconds)
        print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
        write_json(arguments.out / "gpu-check.json", header | {"summary": summary(results), "results": results})
    write_text(arguments.out / "gpu-check.svg", bar_chart(f"Bertforge: {machine}", _panels(results)))
    print("\n".join(["", *summary(results), f"wrote gpu-check.json and gpu-check.svg to {arguments.out}"]))
    return any(line.startswith("FAILED") for line in summary(results))


if __name__ == "__main__":
    sys.exit(main())
