"""Tensors that say they are on cuda:0 and keep their values in host memory, and the rules of a real device for them."""

import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.pretend_cuda.fp8_rules import check_fp8_product

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

waits: list[str] = []  # each point at which the host would have waited for the device
listener: Callable[[Any, tuple, dict, Any], None] | None = None  # gets each operation, its arguments and its result


def note_wait(cause: str) -> None:
    if threading.current_thread() is not threading.main_thread():  # which holds up no launch
        return
    frames = [
        one for one in traceback.extract_stack() if not any(x in one.filename for x in ("/torch/", "pretend_cuda"))
    ]
    waits.append(f"{cause} at {frames[-1].filename}:{frames[-1].lineno}" if frames else cause)


def pin(tensor: Tensor) -> Tensor:
    tensor.untyped_storage().is_page_locked = True  # type: ignore[attr-defined]
    return tensor


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, host: Tensor) -> "OnDevice":
        return Tensor._make_subclass(cls, host, False, dispatch_device=True, device_for_backend_keys=CUDA)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run(operation, args, kwargs or {})

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def record_stream(self, stream: Any) -> None:
        """There is only one."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OnDevice({tuple(self.shape)}, {self.dtype})"


def is_on_device(value: Any) -> bool:
    return isinstance(value, OnDevice)


def on_host(value: Any) -> Any:
    """The same memory as a plain tensor."""
    if not is_on_device(value):
        return value
    host = torch.empty(0, dtype=value.dtype, device="cpu")
    return host.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """An operation's arguments nest only one deep, and torch's general walk would take a fifth of a step's time."""
    flat = (one for value in values for one in (value if isinstance(value, (list, tuple)) else [value]))
    return [one for one in flat if isinstance(one, Tensor)]


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(change, one) for one in value])
    return change(value)


def _check_copy(host: Tensor | None, non_blocking: bool) -> None:
    if not (non_blocking and host is not None and hasattr(host.untyped_storage(), "is_page_locked")):
        note_wait("a copy that blocks, or whose host memory is not pinned")


def _apply_device_rules(operation: Any, args: tuple, kwargs: dict, tensors: list[Tensor], to_device: bool) -> None:
    name, on_device = operation.overloadpacket.__name__, list(map(is_on_device, tensors))
    if name == "_to_copy":
        if on_device[0] != to_device:
            _check_copy(args[0] if to_device else None, kwargs.get("non_blocking", False))
    elif name == "copy_":
        if on_device[0] != on_device[1]:
            _check_copy(tensors[on_device.index(False)], len(args) > 2 and args[2])
    elif name in _INDEXING and on_device[0]:
        if any(index is not None and (index.dtype == torch.bool or not is_on_device(index)) for index in args[1]):
            note_wait("indexing by a mask or by the host's indexes")
    elif any(not is_on_device(one) and (one.ndim or (one is args[0] and name.endswith("_"))) for one in tensors):
        raise RuntimeError(f"{operation} was given tensors on cuda:0 and on the CPU")
    elif _READS_VALUES & set(operation.tags):
        note_wait(name)


def _compute(operation: Any, args: tuple, kwargs: dict) -> Any:
    """With stand-ins for what only CUDA has."""
    if operation is aten.addmm.dtype_out:
        return torch.addmm(args[0], args[1].float(), args[2].float(), out=kwargs["out"])
    if operation.overloadpacket is aten._scaled_mm:
        check_fp8_product(operation, args, kwargs)
    if operation in _PRODUCTS and all(factor.dtype == torch.bfloat16 for factor in args):
        # As a GPU sums them. Most CPUs would take many times as long in bf16.
        return operation(*(factor.float() for factor in args), **kwargs).bfloat16()
    result = operation(*args, **kwargs)
    # As a kernel that is only counted leaves its output unwritten.
    return result.zero_() if "empty" in operation.overloadpacket.__name__ else result


def run(operation: Any, args: tuple, kwargs: dict) -> Any:
    if operation is torch.ops.prim.device.default:
        return CUDA
    tensors = _tensors_in([*args, *kwargs.values()])
    any_on_device = any(map(is_on_device, tensors))
    to_device = torch.device(kwargs["device"]).type == "cuda" if kwargs.get("device") else any_on_device
    is_collective = operation.namespace == "c10d" and operation.overloadpacket.__name__ != "barrier"
    if is_collective and not all(map(is_on_device, tensors)):
        raise RuntimeError(f"{operation} was given a tensor on the CPU, which NCCL refuses")
    if kwargs.get("pin_memory"):
        return pin(operation(*args, **kwargs | {"pin_memory": False}))
    if not (to_device or any_on_device):
        return operation(*args, **kwargs)

    _apply_device_rules(operation, args, kwargs, tensors, to_device)
    host_args, host_kwargs = _mapped(on_host, args), {name: _mapped(on_host, kwargs[name]) for name in kwargs}
    if kwargs.get("device"):
        host_kwargs["device"] = "cpu"
    if operation.overloadpacket is aten._to_copy:
        host_kwargs["non_blocking"] = False
    result = _compute(operation, host_args, host_kwargs)
    if listener:
        listener(operation, host_args, host_kwargs, result)
    if operation.overloadpacket in (aten.resize_, aten.set_):
        args[0].data = OnDevice(result)
    hosts = _tensors_in([*host_args, *host_kwargs.values()])
    given = {id(host): tensor for host, tensor in zip(hosts, tensors, strict=True)}

    def placed(value: Any) -> Any:
        if id(value) in given:  # written in place
            return given[id(value)]
        return OnDevice(value) if to_device and torch.is_tensor(value) else value

    return _mapped(placed, result)


class DeviceMode(TorchDispatchMode):
    """For the operations that have no tensor on the device to announce them, such as `torch.zeros`."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return run(operation, args, kwargs or {})
