"""Compiles the launches of a real training step for a GPU that need not exist, and prints a JSON line on each.

usage: python -m benchmarks.compiling CAPABILITY HIDDEN,HEADS,DTYPE ...
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.rows import LARGE, Rows, our_loss
from bertforge.kernels.triton_set import TRITON
from bertforge.model.pretraining import BertForPretraining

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


def describe(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        dump = subprocess.run(
            [tool, "-res-usage", "-sass", file.name], capture_output=True, text=True, check=True
        ).stdout
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", dump)
    loop = _main_loop(dump)
    return {
        "registers": int(registers),
        "spilled": int(stack),
        "shared": kernel.metadata.shared,
        "loop": len(loop),
        "mma": "+".join(sorted({opcode for opcode in loop if "MMA" in opcode})),
        "async_loads": loop.count("LDGSTS"),
    }


def pretend_gpu(capability: int) -> dict[str, tuple[str, dict[str, Any], Any]]:
    """From now on a launch only compiles. The dictionary fills with each distinct kernel: (name, arguments, kernel)."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    compiled, launch = {}, JITFunction.run

    def compile_only(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        kernel = launch(self, *args, warmup=True, **kwargs)
        operation = self.fn.__module__.rpartition(".")[2].removesuffix("_triton")
        compiled[kernel.hash] = operation + self.fn.__name__, kwargs, kernel

    JITFunction.run = compile_only
    return compiled


def main(capability: str, *variants: str) -> None:
    compiled = pretend_gpu(int(capability))
    for variant in variants:
        hidden, heads, dtype = variant.split(",")
        for rate in (0.0, 0.1):
            sizes = {"layers": 1, "hidden": int(hidden), "heads": int(heads), "intermediate": 4 * int(hidden)}
            config = dataclasses.replace(LARGE, **sizes, dropout=rate, attention_dropout=rate)  # type: ignore[arg-type]
            with torch.device("meta"):
                model = BertForPretraining(config, TRITON).to(getattr(torch, dtype))
            counts = []
            for count, seq_len in ((1, 16), (16, 128), (7, 512)):
                our_loss(model, Rows.random(count, seq_len, 100), torch.device("meta")).backward()
                counts.append(len(compiled))
            if len(set(counts)) > 1:
                raise RuntimeError(f"a new batch size compiled new kernels: {counts}")
        for name, arguments, kernel in compiled.values():
            dropout = arguments.get("DROPOUT", False)
            print(json.dumps({"variant": variant, "kernel": name, "dropout": dropout, **describe(kernel)}))
        compiled.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
