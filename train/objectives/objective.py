"""What the one training loop needs to know of what it teaches: masked rows in pretraining, or a task's examples."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from bertforge.kernels.sets import Kernels
from bertforge.train.data.order import RankBatch
from bertforge.train.distributed.engine import Engine
from bertforge.train.distributed.ranks import Ranks

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Validation:
    metrics: Metrics
    loss: float | None  # the best step has the lowest; for a task, minus its main score
    summary: str


class Loss(Protocol):
    """Enough to run micro-batches, and so to time them."""

    seq_len: int  # most tokens in a sequence
    mask_rate: float  # share of the tokens that reach the vocabulary head
    loss_weights: tuple[float, ...]  # how much each of the losses counts

    def largest_micro_batch(self, rows: int, max_tokens: int) -> Any:
        """A micro-batch of at most `rows` rows that takes as much memory as any."""

    def tokens_in(self, micro_batch: Any) -> int: ...

    def loss_sums(
        self, model: nn.Module, kernels: Kernels, micro_batch: Any, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """For each of the losses, (its sum, the correct predictions)."""

    def metrics(self, losses: list[float], correct: list[float], counts: list[float]) -> Metrics: ...


class Objective(Loss, Protocol):
    fingerprint: str
    unigram_loss: float | None  # if there is one, the masked-LM loss is watched for trouble
    can_validate: bool

    def prepare(self, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
        """Loads what it needs on the device, besides the model that is trained."""

    def describe(self, rows: int) -> str:
        """What training on so many rows amounts to."""

    def warnings(self, batch_size: int) -> Iterator[str]: ...

    def first_lengths(self, count: int) -> np.ndarray:
        """Of the rows of the first batch, if it has so many."""

    def read_batch(self, place: int, count: int, progress: float, ranks: Ranks, max_tokens: int) -> RankBatch:
        """This rank's part of the `count` rows after the first `place`. `progress` runs from 0 to 1 in a phase."""

    def validate(self, engine: Engine, max_tokens: int, ranks: Ranks) -> Validation: ...
