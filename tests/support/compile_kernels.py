"""Compiles the launches of a training step for a GPU that need not exist, and prints a JSON line on each.

usage: compile_kernels.py CAPABILITY HIDDEN HEADS DTYPE DROPOUT     (TRITON_INTERPRET must be unset)
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from bertforge.kernels import attention_triton, layer_norm_triton
from bertforge.kernels.backend import Kernels
from bertforge.model.batch import Batch
from bertforge.model.config import BertConfig
from bertforge.model.pretraining import BertForPretraining


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }


def main(capability, hidden, heads, dtype, dropout):
    target = GPUTarget("cuda", int(capability), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    compiled, launch = {}, JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}", kernel

    JITFunction.run = compile_only
    config = BertConfig(64, 1, int(hidden), int(heads), 64, dropout=float(dropout), attention_dropout=float(dropout))
    model = BertForPretraining(config, Kernels("triton", attention_triton.attention, layer_norm_triton.layer_norm))
    model.to(getattr(torch, dtype))
    for lengths in (np.array([1]), np.array([16]), np.array([130, 7])):  # none of which may compile anew
        batch = Batch.of(np.zeros(lengths.sum(), int), lengths, lengths, torch.device("cpu"))
        sum(logits.sum() for logits in model(batch, torch.tensor([0]))).backward()
    for name, kernel in compiled.values():
        print(json.dumps({"kernel": name, **describe(kernel)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
