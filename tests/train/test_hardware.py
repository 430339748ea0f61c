import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bertforge.kernels.backend import select_kernels
from bertforge.model.batch import Batch
from bertforge.model.config import BertConfig
from bertforge.model.pretraining import BertForPretraining
from bertforge.train import hardware
from bertforge.train.loader import MicroBatch
from bertforge.train.objective import loss_sums

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CONFIG = BertConfig(1000, layers=3, hidden=64, heads=1, intermediate=256)


def micro_batch(device):
    lengths, masked = np.full(2, 120), torch.arange(36, device=device)
    return MicroBatch(Batch.of(np.zeros(240, int), lengths, lengths, device), masked, masked, masked[:2])


def test_counted_flops_are_those_that_pytorch_counts():
    with FlopCounterMode(display=False) as counter:
        loss_sums(BertForPretraining(CONFIG), micro_batch(torch.device("cpu")))[0].sum().backward()
    assert hardware.training_flops(CONFIG, 240, 2 * 120**2, 36) == pytest.approx(counter.get_total_flops(), rel=0.005)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_memory_estimate_covers_what_a_step_saves(kernels):
    model = BertForPretraining(CONFIG, select_kernels(kernels, DEVICE, torch.float32, 64, 64)).to(DEVICE)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_sums(model, micro_batch(DEVICE))
    for parameter in model.parameters():
        saved.pop(parameter.data_ptr(), None)
    measured = sum(tensor.untyped_storage().nbytes() for tensor in saved.values()) / 240
    assert measured < hardware.activation_bytes(CONFIG, 120, 0.15, 4, kernels, DEVICE.type) < 1.7 * measured


@pytest.mark.parametrize(("capability", "precision"), [((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_precision_goes_by_compute_capability(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware.choose_precision("auto", torch.device("cuda")) == precision
