import pytest
import torch


def poisoned(allocate):
    def allocate_nan(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(float("nan")) if tensor.is_floating_point() else tensor

    return allocate_nan


@pytest.fixture
def device(monkeypatch):
    """A GPU if there is one. Otherwise the CPU, where the kernels run in the interpreter."""
    # Memory that a kernel fails to write then shows as NaN.
    for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))
    if torch.cuda.is_available():
        return torch.device("cuda")
    from support import interpreter

    interpreter.mend_bf16(monkeypatch)
    interpreter.check_memory_use(monkeypatch)
    return torch.device("cpu")
