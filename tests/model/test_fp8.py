"""Whole models in FP8."""

import dataclasses
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from benchmarks.rows import Rows, our_loss
from bertforge.kernels.sets import REFERENCE, TORCH
from bertforge.kernels.triton_set import TRITON
from bertforge.model.batch import Batch
from bertforge.model.companions.student import ObservedModel
from bertforge.model.config import ModelConfig
from bertforge.model.families.modernbert import ModernBertConfig
from bertforge.model.fp8 import fp8_scales
from bertforge.model.pretraining import PretrainingModel
from support.numerics import relative_error

SIZES = {"layers": 3, "hidden": 32, "heads": 2, "intermediate": 48}
CONFIGS = {
    "bert": ModelConfig(70, **SIZES),
    "modernbert": ModernBertConfig(70, **SIZES, window=4),
    "odd modernbert": ModernBertConfig(70, **SIZES | {"hidden": 48}, dropout=0.1, attention_dropout=0.1),
}
ROWS = Rows.random(2, 80, 70)
each_model = pytest.mark.parametrize("name", CONFIGS)


def model_of(config, kernels, device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = PretrainingModel(config, kernels).to(device, torch.bfloat16).to(dtype)
    model.encoder.embeddings.eval()  # its dropout is PyTorch's, whose mask on a GPU depends on the type
    return model


def gradients(model, scales=None):
    torch.manual_seed(1)
    model.zero_grad()
    with scales.step() if scales else nullcontext():
        our_loss(model, ROWS, model.encoder.embeddings.tokens.device).backward()
    if scales:
        scales.update(scales.measurements().peaks.cpu().numpy())
    return torch.cat([one.grad.flatten() for one in model.parameters()])


def counting_casts(model):
    """Fills with the shape of each tensor that is cast in a pass of its own."""
    shapes, casts = [], model.kernels.fp8

    def cast(x, operand):
        shapes.append(tuple(x.shape))
        return casts.cast(x, operand)

    model.kernels = dataclasses.replace(model.kernels, fp8=casts._replace(cast=cast))
    return shapes


@each_model
def test_the_kernels_write_the_copies_that_separate_casts_would(name, device):
    """A first step casts each operand on its own. The second, on the same rows, has the same scales."""
    model = model_of(CONFIGS[name], TRITON, device)
    shapes, scales = counting_casts(model), fp8_scales(model, device)
    separate, measured = gradients(model, scales), scales.measurements()
    assert len(shapes) == 3 * 4 * 3
    shapes.clear()
    fused = gradients(model, scales)

    # The weights, the first layer's input, and what the last layer picks out. The odd model also casts what has
    # passed its dropout, and the gradient of heads that are no power of two wide.
    assert len(shapes) == 4 * 3 + 2 + (3 + 3 if name == "odd modernbert" else 0)
    assert relative_error(fused, separate) < 1e-4  # a bias's gradient is summed in another order
    assert all(map(torch.equal, scales.measurements(), measured))


@each_model
@pytest.mark.parametrize("kernels", [TRITON, TORCH], ids=["triton", "torch"])
def test_every_gradient_is_near_float64(name, kernels, device):
    config = CONFIGS[name] if kernels is TRITON else dataclasses.replace(CONFIGS[name], dropout=0, attention_dropout=0)
    exact, model = model_of(config, REFERENCE, device, torch.float64), model_of(config, kernels, device)
    scales = fp8_scales(model, device)
    scales.peaks[:] = [4, 0.1, 0.1]
    gradients(exact), gradients(model, scales)
    errors = {name: relative_error(one.grad, exact.get_parameter(name).grad) for name, one in model.named_parameters()}
    # E5M2 rounds a value by 5% in the root mean square, and E4M3 by 2.6%. In bf16 they would be within 2%.
    assert max(errors.values()) < 0.2 and errors["encoder.layers.0.mlp_up.weight"] > 0.04, errors


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_activation_checkpointing_changes_nothing(name, device):
    results = []
    for recompute in (False, True):
        model = model_of(CONFIGS[name], TRITON, device)
        model.encoder.recompute, scales = recompute, fp8_scales(model, device)
        scales.peaks[:] = [4, 0.1, 0.1]
        results.append((gradients(model, scales), torch.from_numpy(scales.peaks)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        *(("bert", operation) for operation in ("attend", "expand", "project_add_norm")),
        *(("modernbert", operation) for operation in ("rotary_attend", "add_norm", "gated_expand")),
    ],
)
def test_an_operation_that_writes_no_copy_may_stand_between_those_that_do(name, operation, device):
    config = dataclasses.replace(CONFIGS[name], layers=2, dropout=0, attention_dropout=0)
    model = model_of(config, dataclasses.replace(TRITON, **{operation: getattr(TORCH, operation)}), device)
    scales = fp8_scales(model, device)
    separate = gradients(model, scales)
    assert relative_error(gradients(model, scales), separate) < 1e-4


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_a_tensor_with_two_readers_gets_the_gradients_of_both(name, device):
    """A student's last layer reads its input twice."""
    torch.manual_seed(0)
    model = ObservedModel(dataclasses.replace(CONFIGS[name], layers=2), TRITON).to(device, torch.bfloat16).eval()
    batch, scales = Batch.of(ROWS.ids, ROWS.lengths, ROWS.b_starts, device), fp8_scales(model, device)
    weight, results = model.encoder.layers[0].mlp_down.weight, []
    for _ in range(2):
        with scales.step():
            qkv, logits, _ = model(batch, torch.from_numpy(ROWS.masked).to(device))
            results += torch.autograd.grad(qkv.float().square().sum() + logits[:, :70].float().square().sum(), weight)
        scales.update(scales.measurements().peaks.cpu().numpy())
    assert relative_error(*results) < 0.1  # a part is rounded twice


def test_only_the_trained_matrices_of_the_layers_have_scales():
    model = model_of(CONFIGS["bert"], TORCH, "cpu")
    model.encoder.layers[0].requires_grad_(False)
    scales = fp8_scales(model, torch.device("cpu"))
    own = ["attention.self.query", "attention.output.dense", "intermediate.dense", "output.dense"]
    assert scales.names == [f"bert.encoder.layer.{layer}.{name}.weight" for layer in (1, 2) for name in own]
    with scales.step():
        our_loss(model, ROWS, torch.device("cpu")).backward()
    assert np.all(scales.measurements().peaks.numpy() > 0)
