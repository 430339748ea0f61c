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
LARGE = ["bert,1024,16,bfloat16", "modernbert,1024,16,bfloat16"]
FP8 = ["bert,1024,16,fp8", "modernbert,1024,16,fp8"]
# The untuned tiles of the H100 and those of all other cards, with each model's usual dropout.
QUICK = {90: [LARGE[0], f"{LARGE[1]},0", f"{FP8[0]},0.1"], 80: [f"{LARGE[0]},0.1", f"{LARGE[1]},0"]}
OTHER_SIZES = [
    *(f"bert,{hidden},{hidden // 64},bfloat16" for hidden in (768, 512, 256, 128)),
    *("bert,1024,16,float16", "modernbert,768,12,bfloat16", "modernbert,128,2,bfloat16", "modernbert,1024,16,float16"),
    *("bert,768,12,fp8", "modernbert,768,12,fp8"),
]
UNUSUAL = [  # may spill, but must fit
    *("bert,384,12,bfloat16", "bert,4096,32,bfloat16", "bert,1024,16,float32", "bert,256,2,float32"),
    *("modernbert,4096,32,bfloat16", "modernbert,1024,16,float32"),
]
MOST_MB = {"BERT-Large": (2.3, 0.85), "ModernBERT-Large": (2.5, 0.95)}  # for each token: (moved, saved)
MOST_FP8_MB = 0.6  # moved for each token, beyond bf16's
MOST_DROPOUT_COST = 2.0
SHORT, LONG, MOST_GROWTH = 1024, 8192, 1.05  # for each token; a short row has more edges, where the window is cut off
MOST_GELU_INSTRUCTIONS, MOST_ACCUMULATION_BYTES, MOST_LAMB_BYTES, MOST_MUON_PRODUCTS = 26, 10, 60, 60
MOST_FP8_GELU_INSTRUCTIONS = 58  # it also casts, counts and transposes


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
        if others := [cast for cast in one["fp8_casts"] if not cast.startswith("cvt.rn.satfinite.")]:
            yield f"{place}: casts by {others[0]}, and so does not round to the nearest and saturate"
        if one["variant"] in UNUSUAL:
            continue
        if one["spilled"]:
            yield f"{place}: spills {one['spilled']} bytes"
        if one["serialized"]:
            yield f"{place}: its wgmma instructions are serialized"
        if one["kernel"].startswith(("rotary", "geglu", "add_norm", "fp8")) and one["narrow"]:
            yield f"{place}: {one['narrow']} loads and stores of only a byte or two"
        if one["variant"] == "candidates":  # tuning drops the slow ones
            continue
        most_for_gelu = MOST_FP8_GELU_INSTRUCTIONS if one["fp8_casts"] else MOST_GELU_INSTRUCTIONS
        if one["kernel"].startswith("gelu") and one["per_element"] > most_for_gelu:
            yield f"{place}: {one['per_element']} instructions an element"
        if one["kernel"].startswith("attention"):
            if mma not in one["mma"].split("+") or not one["async_loads"]:
                yield f"{place}: its loop lacks {mma} or asynchronous loads"
            plain = plain_loops.get((one["variant"], one["kernel"]))
            if plain and (cost := one["loop"] / plain) > MOST_DROPOUT_COST:
                yield f"{place}: dropout makes its loop {cost:.2f} times as long"


def broken_step_limits(counts: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name in ("lamb", "adamw", "muon", "lamb, in FP8"):
        own = counts[name]
        if own["micro_step_waits"]:
            yield f"{name}: a micro-step waits for the device: {own['micro_step_waits'][0]}"
        if len(own["update_waits"]) > 1:
            yield f"{name}: an update has more than one read-back: {'; '.join(own['update_waits'])}"
        # FP8's products cannot add to their output. That pass counts against MOST_FP8_MB.
        if "FP8" not in name and own["accumulation_bytes"] > MOST_ACCUMULATION_BYTES:
            yield f"{name}: accumulation moves {own['accumulation_bytes']} bytes a parameter in a micro-step"
    if counts["lamb"]["update_bytes"] > MOST_LAMB_BYTES:
        yield f"lamb: an update moves {counts['lamb']['update_bytes']} bytes a parameter"
    if counts["muon"]["update_products"] > MOST_MUON_PRODUCTS or counts["muon"]["product_types"] != ["torch.bfloat16"]:
        yield f"muon: {counts['muon']['update_products']} products in {', '.join(counts['muon']['product_types'])}"


def broken_traffic_limits(traffic: dict[str, Any]) -> Iterator[str]:
    for name, (most_moved, most_saved) in MOST_MB.items():
        for seq_len, count in traffic[name].items():
            if count["moved_mb"] > most_moved or count["saved_mb"] > most_saved:
                yield f"{name} at length {seq_len}: over {most_moved} MB moved or {most_saved} MB saved"


def broken_fp8_limits(added: dict[str, Any]) -> Iterator[str]:
    for name, by_length in added.items():
        for seq_len, count in by_length.items():
            if count["moved_mb"] > MOST_FP8_MB:
                yield f"{name} at length {seq_len}: FP8 adds {count['moved_mb']:.2f} MB, over {MOST_FP8_MB}"


def broken_window_limits(counts: dict[str, Any]) -> Iterator[str]:
    for name, by_length in counts.items():
        for unit in ("flops", "bytes"):
            growth = by_length[str(LONG)][unit] / by_length[str(SHORT)][unit]
            if name.startswith("local") and growth > MOST_GROWTH:
                yield f"{name}: a token takes {growth:.2f} times the {unit} at length {LONG} as at {SHORT}"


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
    print(f"\n{f'sm_{capability} model':<31}{'kernel':<37}" + "".join(f"{name:>12}" for name in columns))
    for one in sorted(kernels, key=lambda one: (one["variant"], one["kernel"], one["dropout"])):
        print(f"{one['variant']:<31}{one['kernel']:<37}" + "".join(f"{one[name]!s:>12}" for name in columns))


def _print_traffic(step: dict[str, Any]) -> None:
    print("\nIn bf16, MB a token: moved outside matrix products and attention, and saved for backward")
    for name, by_length in step["traffic"].items():
        for seq_len, count in by_length.items():
            figures = "moved {moved_mb:.2f}  saved {saved_mb:.3f}  launches {launches}".format(**count)
            print(f"  {name:<26}length {seq_len:<6}{figures}")
    print("What FP8 adds to that, in attention too")
    for name, by_length in step["fp8"].items():
        for seq_len, count in by_length.items():
            figures = "moved {moved_mb:+.2f}  saved {saved_mb:+.3f}  launches {launches:+}".format(**count)
            print(f"  {name:<26}length {seq_len:<6}{figures}")
    if step["host_ms"]:
        print(f"host time of BERT-Large's micro-step, without the driver's: {step['host_ms']:.0f} ms")


def _print_windows(counts: dict[str, Any]) -> None:
    print("\nAttention of one head, forward and backward: FLOPs and bytes allocated, for each token")
    for name, by_length in counts.items():
        for seq_len, count in by_length.items():
            print(f"  {name:<17}length {seq_len:<6}{count['flops']:>10,} FLOPs{count['bytes']:>9,} bytes")


def _builds(arguments: argparse.Namespace) -> list[tuple[list[int], list[str], str | None]]:
    """Each process's (capabilities, variants, folder of another Triton). A process takes seconds to start."""
    if arguments.quick:
        return [([capability], variants, None) for capability, variants in QUICK.items()]
    variants = LARGE + FP8 + (OTHER_SIZES + UNUSUAL if arguments.all_sizes else [])
    folders = [None, arguments.oldest_triton] if arguments.oldest_triton else [None]
    others = [capability for capability in CARDS if capability != 90]
    return [(others, variants, None), *(([90], [*variants, "candidates"], folder) for folder in folders)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--all-sizes", action="store_true", help="every model's width, fp16 and fp32")
    extent.add_argument("--quick", action="store_true", help="only the untuned kernels, for the A100 and H100")
    parser.add_argument("--oldest-triton", help="a folder that holds another Triton, to compile for the H100 with too")
    arguments = parser.parse_args()
    builds, problems = _builds(arguments), list[str]()
    with ThreadPoolExecutor(usable_cores()) as pool:
        compiled = [
            pool.submit(_run, "compiling", ",".join(map(str, capabilities)), *variants, triton_folder=folder)
            for capabilities, variants, folder in builds
        ]
        counted = pool.submit(_run, "pretend_cuda", "benchmarks.engine_counts")
        traffic = pool.submit(_run, "traffic", *(["--quick"] if arguments.quick else []))
        windows = pool.submit(_run, "window_counts", SHORT, LONG)
        for (capabilities, _, triton_folder), build in zip(builds, compiled, strict=True):
            version = os.path.basename(triton_folder) if triton_folder else f"triton-{triton.__version__}"
            for capability in capabilities:
                kernels = [one for one in build.result() if one["capability"] == capability]
                print(f"\n{version}", end="")
                _print_kernels(capability, kernels)
                problems += (f"{version} {problem}" for problem in broken_limits(capability, kernels))

    (engine_counts,), (step,), (window_counts,) = counted.result(), traffic.result(), windows.result()
    _print_step(engine_counts)
    _print_traffic(step)
    _print_windows(window_counts)
    problems += broken_step_limits(engine_counts)
    problems += broken_traffic_limits(step["traffic"])
    problems += broken_fp8_limits(step["fp8"])
    problems += broken_window_limits(window_counts)
    print("\n" + "\n".join(f"OVER THE LIMIT {problem}" for problem in problems) if problems else "\nall within limits")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
