import pytest
import torch

from bertforge.files.errors import UserError
from bertforge.kernels.selection import devices
from bertforge.kernels.selection.backend import select_kernels
from bertforge.kernels.selection.self_check import Workload

CPU = torch.device("cpu")
WORK = Workload(128, 2, 512, 64, 0.1, torch.bfloat16)


@pytest.fixture(autouse=True)
def no_usable_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES=0", "SLURM_GPUS_ON_NODE=8", "SLURM_JOB_GPUS=0"])
def test_an_allocated_gpu_that_torch_cannot_use_is_an_error(variable, monkeypatch):
    monkeypatch.setenv(*variable.split("="))
    with pytest.raises(UserError, match=f"{variable}.*torch.*device=cpu"):
        devices.device_type("auto")
    assert devices.device_type("cpu") == "cpu"


def test_a_present_gpu_is_an_error_unless_it_was_hidden(tmp_path, monkeypatch):
    assert devices.device_type("auto") == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(UserError, match="this machine has a GPU"):
        devices.device_type("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.device_type("auto") == "cpu"
    with pytest.raises(UserError, match="device=cuda"):
        devices.device_type("cuda")


def test_on_a_cpu_auto_is_pytorch_and_the_interpreter_refuses_bf16():
    assert select_kernels("auto", WORK, CPU).name == "torch"
    with pytest.raises(UserError, match="computes bf16 wrongly"):
        select_kernels("triton", WORK, CPU)
