"""Which of a model's products `precision=fp8` concerns: those of the encoder's layers, if they are trained.

Embeddings, heads, a generator and a teacher keep the model's own type.
"""

import torch

from bertforge.kernels.fp8.scales import Matrix, Scales
from bertforge.model.families.tensor_table import HfTensor
from bertforge.model.hf_names import hf_tensors
from bertforge.model.huggingface import Model


def fp8_scales(
    model: Model, device: torch.device, bf16_layers: int = 0, keeps_weights: bool = True, loss_factor: int = 1
) -> Scales:
    """For all but the first `bf16_layers`. A product has its matrix's Hugging Face name, and Q, K and V the query's."""
    tensors: dict[int, HfTensor] = {}
    for tensor in hf_tensors(model.config):
        tensors.setdefault(id(model.get_parameter(tensor.parameter)), tensor)
    matrices: dict[str, Matrix] = {}
    for matrix in model.encoder.matrices():
        tensor = tensors[id(matrix.weight)]
        if matrix.weight.requires_grad and (tensor.layer or 0) >= bf16_layers:
            matrices[tensor.name] = matrix
    return Scales(matrices, model.kernels.fp8, device, keeps_weights, loss_factor)
