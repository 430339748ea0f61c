"""What the heads and the engine know of an encoder. Each file in `families/` has one.

ZeRO-3 gathers parameters a `Layer` at a time, and elsewhere a module at a time: none may be used outside its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bertforge.kernels.fp8.scales import Matrix
from bertforge.model.batch import Batch
from bertforge.model.config import ModelConfig


class Layer(nn.Module):
    """Its last argument, `kept`, names the only tokens whose output is wanted. It uses each matrix once a pass."""


class Encoder(nn.Module, ABC):
    embeddings: Any  # with the parameter `tokens`
    layers: nn.ModuleList

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.recompute = False  # keep only each layer's input, and run the layer again in the backward pass

    @property
    def is_frozen(self) -> bool:
        return not self.embeddings.tokens.requires_grad

    @abstractmethod
    def states(self, batch: Batch) -> Iterator[Tensor]:
        """[tokens, hidden]: the embeddings, and then each layer's output. The last is the encoder's output."""

    @abstractmethod
    def last_layer_inputs(self, batch: Batch) -> tuple[Any, ...]:
        """Runs all that comes before that layer."""

    @abstractmethod
    def matrices(self) -> Iterator[Matrix]:
        """The layers' matrices, which `precision=fp8` multiplies in FP8."""

    def finish(self, output: Any) -> Tensor:
        """From the last layer's output to the encoder's."""
        return output

    def run(self, layer: nn.Module, *inputs: Any) -> Any:
        if self.recompute and self.training:
            # Reentrant, because the other kind keeps weights whose memory ZeRO-3 has meanwhile released.
            return checkpoint(layer, *inputs, use_reentrant=True)
        return layer(*inputs)

    def forward(self, batch: Batch, kept: Tensor | None = None) -> Tensor:
        """[tokens, hidden], or only the tokens at the indexes `kept`, which spares the last layer most of its work."""
        return self.finish(self.run(self.layers[-1], *self.last_layer_inputs(batch), kept))
