"""`make kernel-report`: what the compiler makes of the kernels, and what a step asks of a GPU. Fails past a limit."""

import argparse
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
MOST_GELU_INSTRUCTIONS, MOST_ACCUMULATION_BYTES, MOST_LAMB_BYTES, MOST_MUON_PRODUCTS = 26, 10, 60, 60


def _run(module: str, *arguments: object, triton_folder: str | None = None) -> list[Any]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": triton_folder} if triton_folder else {}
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
        if one["serialized"]:
            yield f"{place}: its wgmma instructions are serialized"
        if one["variant"] == "candidates":  # tuning drops the slow ones
            continue
        if one["kernel"].startswith("gelu") and one["per_element"] > MOST_GELU_INSTRUCTIONS:
            yield f"{place}: {one['per_element']} instructions an element"
        if one["kernel"].startswith("attention"):
            if mma not in one["mma"].split("+") or not one["async_loads"]:
                yield f"{place}: its loop lacks {mma} or asynchronous loads"
            if (cost := one["loop"] / max(1, plain_loops[one["variant"], one["kernel"]])) > MOST_DROPOUT_COST:
                yield f"{place}: dropout makes its loop {cost:.2f} times as long"


def broken_step_limits(counts: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name in ("lamb", "adamw", "muon"):
        own = counts[name]
        if own["micro_step_waits"]:
            yield f"{name}: a micro-step waits for the device: {own['micro_step_waits'][0]}"
        if len(own["update_waits"]) > 1:
            yield f"{name}: an update has more than one read-back: {'; '.join(own['update_waits'])}"
        if own["accumulation_bytes"] > MOST_ACCUMULATION_BYTES:
            yield f"{name}: accumulation moves {own['accumulation_bytes']} bytes a parameter in a micro-step"
    if counts["lamb"]["update_bytes"] > MOST_LAMB_BYTES:
        yield f"lamb: an update moves {counts['lamb']['update_bytes']} bytes a parameter"
    if counts["muon"]["update_products"] > MOST_MUON_PRODUCTS or counts["muon"]["product_types"] != ["torch.bfloat16"]:
        yield f"muon: {counts['muon']['update_products']} products in {', '.join(counts['muon']['product_types'])}"


def _print_step(counts: dict[str, dict[str, Any]]) -> None:
    print("\nA step through the engine, in bf16 at ZeRO stage 1 on one rank; bytes are for each parameter")
    for name, own in counts.items():
        print(
            f"  {name:<24} micro-step: {len(own['micro_step_waits'])} waits, {own['micro_step_launches']} launches, "
            f"{own['accumulation_bytes']} bytes of accumulation; update: {len(own['update_waits'])} read-backs, "
            f"{own['update_launches']} launches, {own['update_bytes']} bytes, {own['update_products']} products"
        )


def _print_kernels(capability: int, kernels: list[dict[str, Any]]) -> None:
    columns = ("dropout", "registers", "spilled", "shared", "loop", "mma", "async_loads", "serialized", "per_element")
    print(f"\n{f'sm_{capability} hidden,heads,type':<26}{'kernel':<28}" + "".join(f"{name:>12}" for name in columns))
    for one in sorted(kernels, key=lambda one: (one["variant"], one["kernel"], one["dropout"])):
        print(f"{one['variant']:<26}{one['kernel']:<28}" + "".join(f"{one[name]!s:>12}" for name in columns))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all-sizes", action="store_true", help="every BERT's width, fp16 and fp32")
    parser.add_argument("--oldest-triton", help="a folder that holds another Triton, to compile for the H100 with too")
    arguments = parser.parse_args()
    variants = LARGE + (OTHER_BERTS + UNUSUAL if arguments.all_sizes else [])
    # A process takes seconds to start. The H100 has one to itself, as it also gets tuning's candidates.
    builds = [([capability for capability in CARDS if capability != 90], None), ([90], None)]
    builds += [([90], arguments.oldest_triton)] if arguments.oldest_triton else []

    def compile_for(capabilities: list[int], triton_folder: str | None) -> list[Any]:
        candidates = ["candidates"] if capabilities == [90] else []
        return _run("compiling", ",".join(map(str, capabilities)), *variants, *candidates, triton_folder=triton_folder)

    problems: list[str] = []
    with ThreadPoolExecutor(usable_cores()) as pool:
        compiled = [pool.submit(compile_for, *build) for build in builds]
        counted, traffic = pool.submit(_run, "pretend_cuda", "benchmarks.engine_counts"), pool.submit(_run, "traffic")
        for (capabilities, triton_folder), build in zip(builds, compiled, strict=True):
            version = os.path.basename(triton_folder) if triton_folder else f"triton-{triton.__version__}"
            for capability in capabilities:
                kernels = [one for one in build.result() if one["capability"] == capability]
                print(f"\n{version}", end="")
                _print_kernels(capability, kernels)
                problems += (f"{version} {problem}" for problem in broken_limits(capability, kernels))

    (engine_counts,), (step,) = counted.result(), traffic.result()
    _print_step(engine_counts)
    problems += broken_step_limits(engine_counts)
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
