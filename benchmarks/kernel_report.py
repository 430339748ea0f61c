"""`make kernel-report`: what the compiler makes of the kernels, and the step's traffic. Fails past a limit.

usage: python -m benchmarks.kernel_report [--all-sizes]
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton

from bertforge.files.processes import usable_cores

# By compute capability: a block's most shared memory, and the tensor-core instruction that should be in use.
CARDS = {80: (163 * 1024, "HMMA"), 89: (99 * 1024, "HMMA"), 90: (227 * 1024, "HGMMA"), 100: (227 * 1024, "UTCHMMA")}
LARGE = ["1024,16,bfloat16"]
OTHER_BERTS = ["768,12,bfloat16", "512,8,bfloat16", "256,4,bfloat16", "128,2,bfloat16", "1024,16,float16"]
UNUSUAL = ["384,12,bfloat16", "4096,32,bfloat16", "1024,16,float32", "256,2,float32"]  # may spill, but must fit
MOST_MOVED_MB, MOST_SAVED_MB, MOST_DROPOUT_COST = 2.3, 0.85, 2.0


def _run(module: str, *arguments: object) -> list[Any]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


def broken_limits(capability: int, kernels: list[dict[str, Any]]) -> Iterator[str]:
    most_shared, mma = CARDS[capability]
    plain_loops = {(one["variant"], one["kernel"]): one["loop"] for one in kernels if not one["dropout"]}
    for one in kernels:
        place = f"sm_{capability} {one['variant']} {one['kernel']}"
        if one["shared"] > most_shared:
            yield f"{place}: {one['shared']} bytes of shared memory, over the card's {most_shared}"
        if one["variant"] in UNUSUAL:
            continue
        if one["spilled"]:
            yield f"{place}: spills {one['spilled']} bytes"
        if one["kernel"].startswith("attention"):
            if mma not in one["mma"].split("+") or not one["async_loads"]:
                yield f"{place}: its loop lacks {mma} or asynchronous loads"
            if (cost := one["loop"] / max(1, plain_loops[one["variant"], one["kernel"]])) > MOST_DROPOUT_COST:
                yield f"{place}: dropout makes its loop {cost:.2f} times as long"


def _print_kernels(capability: int, kernels: list[dict[str, Any]]) -> None:
    columns = ("dropout", "registers", "spilled", "shared", "loop", "mma", "async_loads")
    print(f"\n{f'sm_{capability} hidden,heads,type':<26}{'kernel':<28}" + "".join(f"{name:>12}" for name in columns))
    for one in sorted(kernels, key=lambda one: (one["variant"], one["kernel"], one["dropout"])):
        print(f"{one['variant']:<26}{one['kernel']:<28}" + "".join(f"{one[name]!s:>12}" for name in columns))


def main() -> int:
    variants = LARGE + (OTHER_BERTS + UNUSUAL if "--all-sizes" in sys.argv else [])
    print(f"triton {triton.__version__}")
    problems: list[str] = []
    with ThreadPoolExecutor(usable_cores()) as pool:
        compiled = pool.map(lambda capability: _run("compiling", capability, *variants), CARDS)
        for capability, kernels in zip(CARDS, compiled, strict=True):
            _print_kernels(capability, kernels)
            problems += broken_limits(capability, kernels)

    (step,) = _run("traffic")
    print("\nBERT-Large in bf16, MB a token: moved outside matrix products and attention, and saved for backward")
    for seq_len, counts in step["traffic"].items():
        for name, count in counts.items():
            figures = "moved {moved_mb:.2f}  saved {saved_mb:.3f}  launches {launches}".format(**count)
            print(f"  length {seq_len}  {name:<13} {figures}")
        if counts["bertforge"]["moved_mb"] > MOST_MOVED_MB or counts["bertforge"]["saved_mb"] > MOST_SAVED_MB:
            problems.append(f"length {seq_len}: over {MOST_MOVED_MB} MB moved or {MOST_SAVED_MB} MB saved")
    print(f"host time of a micro-step, without the driver's: {step['host_ms']:.0f} ms")
    print("\n" + "\n".join(f"OVER THE LIMIT {problem}" for problem in problems) if problems else "\nall within limits")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
