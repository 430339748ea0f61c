"""Which of a model's products `precision=fp8` concerns: those of the encoder's layers, if they are trained.

Embeddings, heads, a generator and a teacher keep the model's own type.
"""

import torch

from bertforge.kernels.fp8.scales import Scales
from bertforge.model.hf_names import hf_tensors
from bertforge.model.huggingface import Model


def fp8_scales(model: Model, device: torch.device, keeps_weights: bool = True) -> Scales:
    """Each product has its matrix's Hugging Face name, and that of Q, K and V together has the query's."""
    names: dict[int, str] = {}
    for tensor in hf_tensors(model.config):
        names.setdefault(id(model.get_parameter(tensor.parameter)), tensor.name)
    matrices = {names[id(one.weight)]: one for one in model.encoder.matrices() if one.weight.requires_grad}
    return Scales(matrices, model.kernels.fp8, device, keeps_weights)
