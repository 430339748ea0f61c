"""`torch.cuda`, NCCL and Triton's launcher for the pretend device, which passes for an H100."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.pretend_cuda.tensors import DeviceMode, is_on_device, note_wait, on_host, pin
from benchmarks.quick_interpreter import enable_quick_interpreter

_CARD = SimpleNamespace(name="Pretend H100", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)


def _nothing(*_: object, **__: object) -> None:
    pass


class _Queue:
    """A stream or an event. Work is done as it is queued, so there is never any to order."""

    __init__ = record = wait = wait_stream = wait_event = _nothing

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        note_wait("synchronize")


def _cuda_functions() -> dict[str, Any]:
    answers = {
        "is_available": True, "device_count": 8, "current_device": 0, "is_bf16_supported": True,
        "get_device_capability": (9, 0), "get_device_name": _CARD.name, "get_device_properties": _CARD,
        "memory_allocated": 0, "max_memory_allocated": 0, "memory_reserved": 0, "max_memory_reserved": 0,
        "current_stream": _Queue(), "default_stream": _Queue(), "is_current_stream_capturing": False,
        "stream": nullcontext(), "get_rng_state": torch.zeros(0),  # the device draws from the host's generator
    }  # fmt: skip
    idle = ("_lazy_init", "set_device", "set_rng_state", "manual_seed_all", "empty_cache", "reset_peak_memory_stats")
    # A function of its own for each, as torch.compile keeps a table of them.
    functions: dict[str, Any] = {
        name: lambda *_, answer=answer, **__: answer for name, answer in (answers | dict.fromkeys(idle)).items()
    }
    return functions | {"Stream": _Queue, "Event": _Queue, "synchronize": lambda *_: note_wait("synchronize")}


@torch.no_grad()
def _convert_parameters(module: torch.nn.Module, convert: Callable[[Any], Any]) -> torch.nn.Module:
    """`Module.to` keeps each parameter the same object on a real GPU, but would replace it by one of another class."""
    parameter: Any
    for parameter in module.parameters():
        converted = convert(parameter)
        if is_on_device(converted) == is_on_device(parameter):
            parameter.data = converted
        else:
            torch._C._swap_tensor_impl(parameter, converted.requires_grad_(parameter.requires_grad))
            parameter.__class__, parameter._is_param = type(converted), True
    return module


def _launching_on_the_host(launch: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if any(torch.is_tensor(value) and not is_on_device(value) for value in tree_leaves((args, kwargs))):
            raise RuntimeError(f"the kernel {kernel.fn.__name__} was given a tensor on the CPU")
        with _disable_current_modes():
            return launch(kernel, *tree_map(on_host, args), **kwargs)

    return run


@contextmanager
def pretend() -> Iterator[None]:
    enable_quick_interpreter()
    from triton.runtime.interpreter import InterpretedFunction

    start_group = dist.init_process_group

    def start_gloo_group(backend: str, device_id: object = None, **options: Any) -> None:
        start_group("gloo", **options)

    with ExitStack() as stack:
        for change in (
            patch.multiple(torch.cuda, **_cuda_functions()),
            patch.multiple(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing),
            patch.object(torch.cuda.nccl, "version", lambda: (2, 0, 0)),
            patch.object(dist.distributed_c10d, "_get_object_coll_device", lambda *_: "cuda"),
            patch.object(torch.version, "cuda", "13.0"),
            patch.object(torch.Tensor, "pin_memory", lambda tensor, *_: pin(tensor.clone())),
            patch.object(torch.nn.Module, "_apply", _convert_parameters),
            patch.multiple(dist, init_process_group=start_gloo_group, get_backend=lambda *_: "nccl"),
            patch.object(InterpretedFunction, "run", _launching_on_the_host(InterpretedFunction.run)),
            patch.object(gc, "collect", _nothing),  # DeepSpeed collects a dozen times as it starts, to log GPU memory
            torch.autograd.set_multithreading_enabled(False),
            DeviceMode(),
        ):
            stack.enter_context(change)
        torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would copy to the device unseen by the mode
        yield
