"""Makes Triton's interpreter fit to judge kernels: right in bf16 and FP8, and strict about bounds."""

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle


def widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return Handle(torch.tensor(handle.data).view(torch.bfloat16).float().numpy(), tl.float32)


def mend_bf16(monkeypatch):
    """It multiplies bf16 bit patterns as integers, and truncates where a GPU rounds. Our kernels use nothing else."""
    dot, cast = Builder.create_dot, Builder.cast_impl

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widen(source), target)
        return Handle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    monkeypatch.setattr(Builder, "create_dot", lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest))
    monkeypatch.setattr(Builder, "cast_impl", rounding_cast)


def fp8_magnitudes(mantissa_bits, bias, codes):
    """The value of each finite code without its sign, from the format's definition."""
    exponents, mantissas = np.divmod(np.arange(codes), 1 << mantissa_bits)
    return ((exponents > 0) + mantissas / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponents, 1) - bias)


FP8_MAGNITUDES = {"fp8e4nv": fp8_magnitudes(3, 7, 0x7F), "fp8e5": fp8_magnitudes(2, 15, 0x7C)}


def mend_fp8(monkeypatch):
    """It neither rounds to even nor saturates. This is PTX's cvt.rn.satfinite, written without PyTorch's help."""

    def convert(self, source, target, rounding):
        assert source.dtype.scalar == tl.float32 and rounding.name == "RTNE"
        table, magnitudes = FP8_MAGNITUDES[target.scalar.name], np.abs(source.data)
        halfway = (table[:-1] + table[1:]) / 2
        lower, upper = (np.searchsorted(halfway, magnitudes, side) for side in ("left", "right"))
        codes = np.where(np.isnan(magnitudes), 0x7F, np.where(lower % 2, upper, lower))
        return Handle((codes | np.signbit(source.data) << 7).astype(np.uint8), target.scalar)

    monkeypatch.setattr(Builder, "create_fp_to_fp", convert)


def check_memory_use(monkeypatch):
    """Fails a launch that touches memory outside its tensors, or writes an address twice (on a GPU, a race)."""
    launch, load, store = interpreter.GridExecutor.__call__, Builder.create_masked_load, Builder.create_masked_store
    extents, written = [], []

    def checked_launch(self, *args, **kwargs):
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        extents[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        written[:] = [np.zeros(0, np.uint64)]
        launch(self, *args, **kwargs)
        addresses = np.sort(np.concatenate(written))
        assert np.diff(addresses).all(), "an address is written twice"

    def touched(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            if not any(start <= low and high < stop for start, stop in extents):  # it may span two tensors
                inside = [(start <= addresses) & (addresses < stop) for start, stop in extents]
                assert np.any(inside, 0).all(), "out of bounds"
        return addresses

    def checked_load(self, pointers, mask, *rest, **options):
        touched(pointers, mask)
        return load(self, pointers, mask, *rest, **options)

    def checked_store(self, pointers, value, mask, *rest, **options):
        written.append(touched(pointers, mask))
        return store(self, pointers, value, mask, *rest, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", checked_launch)
    monkeypatch.setattr(Builder, "create_masked_load", checked_load)
    monkeypatch.setattr(Builder, "create_masked_store", checked_store)
