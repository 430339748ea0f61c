"""Compiles the launches of a real training step for a GPU that need not exist, and prints a JSON line on each.

usage: python -m benchmarks.compiling CAPABILITY[,CAPABILITY...] FAMILY,HIDDEN,HEADS,DTYPE[,DROPOUT] ...

FAMILY is bert or modernbert, and DTYPE may be fp8. If no dropout is given, a step is compiled with it and without it.
The word `candidates` in place of a model compiles what tuning would try on BERT-Large and ModernBERT-Large.
"""

import dataclasses
import io
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sized
from contextlib import nullcontext, redirect_stdout
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction

from benchmarks.rows import LARGE, MODERN_LARGE, Rows, later_fp8_step, our_loss
from bertforge.kernels.attention.tiles import choose_tiles
from bertforge.kernels.lamb.torch_op import LambStep, Segments
from bertforge.kernels.selection.candidates import candidates_for, with_candidates
from bertforge.kernels.selection.self_check import needing_gradients, random_arguments
from bertforge.kernels.sets import Kernels
from bertforge.kernels.triton_set import TRITON
from bertforge.model.config import ModelConfig
from bertforge.model.pretraining import PretrainingModel

META = torch.device("meta")
_LARGE = {"bert": LARGE, "modernbert": MODERN_LARGE}
_LAUNCH, _MAKE_CUBIN = JITFunction.run, CUDABackend.make_cubin
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z]\w*)([^;]*);")


def _main_loop(assembly: str) -> list[str]:
    """The opcodes of the longest loop. A jump back across an EXIT is the return of an out-of-line wait, and no loop."""
    found = _INSTRUCTION.findall(assembly)
    opcodes, index_at = [opcode for _, opcode, _ in found], {int(at, 16): i for i, (at, _, _) in enumerate(found)}
    loops = [
        opcodes[index_at[int(target[1], 16)] : index + 1]
        for index, (_, opcode, operands) in enumerate(found)
        if opcode == "BRA" and (target := re.search(r"0x([0-9a-f]+)", operands))
    ]
    return max((loop for loop in loops if "EXIT" not in loop), key=len, default=[])


def _make_cubin_with_notes(backend: Any, source: str, metadata: dict[str, Any], *rest: Any) -> bytes:
    """Only ptxas's notes tell whether each of Hopper's tensor-core instructions waits for the one before."""
    with redirect_stdout(io.StringIO()) as notes:
        cubin = _MAKE_CUBIN(backend, source, metadata, *rest)
    metadata["ptxas_notes"] = notes.getvalue()
    return cubin


def _disassembly(kernel: Any) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe(kernel: Any, arguments: dict[str, Any], disassemble: bool) -> dict[str, Any]:
    notes, dump = kernel.metadata.ptxas_notes, _disassembly(kernel) if disassemble else ""
    (registers,), (stack,) = re.findall(r"Used (\d+) registers", notes), re.findall(r"(\d+) bytes stack frame", notes)
    loop = _main_loop(dump)
    # For a kernel that takes each element once: its loop, or all of it if it has none.
    issued = loop if len(loop) > 1 else [opcode for _, opcode, _ in _INSTRUCTION.findall(dump) if opcode != "NOP"]
    elements = arguments.get("ROWS", 0) * arguments.get("COLUMNS", 0) / (32 * kernel.metadata.num_warps)
    return {
        "dropout": arguments.get("DROPOUT", False),
        "serialized": "serialized" in notes,
        "per_element": round(len(issued) / elements, 1) if elements and issued else None,
        "registers": int(registers),
        "spilled": int(stack),
        "shared": kernel.metadata.shared,
        "loop": len(loop) if issued else None,
        "mma": "+".join(sorted({opcode for opcode in loop if "MMA" in opcode})),
        "async_loads": loop.count("LDGSTS"),
        "narrow": len(re.findall(r"\b(?:ld|st)\.global\.b(?:8|16)\b", kernel.asm["ptx"])),  # of one byte or two
        "fp8_casts": sorted(set(re.findall(r"cvt\.\S*e[45]m[23]\S*", kernel.asm["ptx"]))),
    }


def pretend_gpu(capability: int) -> dict[str, tuple[str, dict[str, Any], Any]]:
    """From now on a launch only compiles. The dictionary fills with each distinct kernel: (name, arguments, kernel)."""
    target = GPUTarget("cuda", capability, 32)
    # Triton keeps a device's target and kernels under its number, so each capability is a device of its own.
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=int
    )
    triton.runtime.driver.set_active(driver)
    choose_tiles.cache_clear()
    compiled = {}

    def compile_only(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        kernel = _LAUNCH(self, *args, warmup=True, **kwargs)
        operation = self.fn.__module__.split(".")[-2]
        name = operation + self.fn.__name__.removeprefix(operation) + ("_local" if kwargs.get("WINDOW") else "")
        if "fp8" not in name and any(isinstance(one, tuple) for one in args):
            name += "_fp8"
        compiled[kernel.hash] = name, kwargs, kernel

    JITFunction.run = compile_only
    return compiled


def _configs(variant: str) -> Iterator[ModelConfig]:
    family, hidden, heads, dtype, *rates = variant.split(",")
    width = int(hidden)
    sizes: dict[str, Any] = {"layers": 1, "hidden": width, "heads": int(heads), "intermediate": 4 * width}
    if dtype == "fp8":  # only a layer that is not the last hands its copies on
        sizes["layers"] = 2
    if family == "modernbert":  # a global layer and a local one
        sizes["layers"] += 1
        sizes["intermediate"] = MODERN_LARGE.intermediate if width == 1024 else 3 * width // 2
    for rate in map(float, rates or (0.0, 0.1)):
        yield dataclasses.replace(_LARGE[family], **sizes, dropout=rate, attention_dropout=rate)


def _launch_a_step(variant: str, compiled: Sized) -> None:
    is_fp8 = variant.split(",")[3] == "fp8"
    dtype = torch.bfloat16 if is_fp8 else getattr(torch, variant.split(",")[3])
    for config in _configs(variant):
        with META:
            model = PretrainingModel(config, TRITON).to(dtype)
        counts = []
        for count, seq_len in ((1, 16), (16, 128), (7, config.max_positions)):
            with later_fp8_step(model, META) if is_fp8 else nullcontext():
                our_loss(model, Rows.random(count, seq_len, 100), META).backward()
            counts.append(len(compiled))
        if len(set(counts)) > 1:
            raise RuntimeError(f"a new batch size compiled new kernels: {counts}")
    if is_fp8:  # whose update is bf16's
        return
    flat, segments = torch.empty(4096, device=META), Segments([slice(0, 4096)], [0], 1, META)
    rule = (1, 1e-3, (0.9, 0.999), 1e-6, 0.01, True)
    TRITON.lamb(LambStep(flat, flat, flat, flat, segments, *rule, id, 1.0, flat.to(dtype)))


def _launch_in_fp8(config: ModelConfig, seq_len: int, kernels: Kernels) -> None:
    with META:
        model = PretrainingModel(dataclasses.replace(config, layers=3), kernels).bfloat16()
    with later_fp8_step(model, META):
        our_loss(model, Rows.random(2, seq_len, 100), META).backward()


def _launch_the_candidates() -> None:
    for config, seq_len in ((LARGE, 128), (LARGE, 512), (MODERN_LARGE, 1024)):
        work = config.workload(torch.bfloat16)
        for operation, candidates in candidates_for(TRITON, work, seq_len, META).items():
            arguments = random_arguments(operation, work, np.array([seq_len]), 8, work.dropout, META)
            for candidate in candidates[1:]:
                if not candidate.is_pytorch:
                    needing_gradients(candidate.function(*arguments))[0].sum().backward()
                    _launch_in_fp8(config, seq_len, with_candidates(TRITON, {operation: candidate}))


def keep_ptxas_notes() -> None:
    """With each kernel, in a cache of their own, as what a real run has cached comes without them."""
    triton.knobs.nvidia.dump_ptxas_log, CUDABackend.make_cubin = True, _make_cubin_with_notes
    triton.knobs.cache.dir = os.path.join(triton.knobs.cache.dir, "with-ptxas-notes")


def main(capabilities: str, *variants: str) -> None:
    keep_ptxas_notes()
    for capability, variant in itertools.product(map(int, capabilities.split(",")), variants):
        if "fp8" in variant and capability < 89:
            continue
        compiled = pretend_gpu(capability)
        _launch_the_candidates() if variant == "candidates" else _launch_a_step(variant, compiled)
        for name, arguments, kernel in compiled.values():
            # Disassembling takes half a second, and only these kernels have limits on their instructions.
            disassemble = variant != "candidates" and name.startswith(("attention", "gelu"))
            place = {"capability": kernel.metadata.target.arch, "variant": variant, "kernel": name}
            print(json.dumps(place | describe(kernel, arguments, disassemble)))


if __name__ == "__main__":
    main(*sys.argv[1:])
