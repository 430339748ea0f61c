"""Between the one table of weights that trains a model with its generator, and the two models that are stored."""

from collections.abc import Mapping

from torch import Tensor

from bertforge.model.config import BertConfig


def exported_weights(config: BertConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `config.alone`."""
    return {name: weight for name, weight in weights.items() if not name.startswith("generator.")}
