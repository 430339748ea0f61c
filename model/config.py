"""A BERT's sizes, and what lies on top of its encoder."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from bertforge.kernels.selection.self_check import Workload

if TYPE_CHECKING:  # the encoder itself needs no file readers
    from bertforge.model.sentence_modules import SentenceModules

CNN_WIDTHS, CNN_FILTERS = (3, 4, 5), 100


@dataclass(frozen=True)
class Head:
    kind: str = "pretraining"  # or features, sequence, cnn, tokens, span, choice
    labels: tuple[str, ...] = ()
    # How it was fine-tuned, so that it is used the same way. Another trainer's model does not say.
    task: str | None = None
    max_len: int = 0
    windows: bool = False
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    may_abstain: bool | None = None

    @property
    def is_pooled(self) -> bool:
        return self.kind in ("pretraining", "features", "sequence", "choice")

    @property
    def is_regression(self) -> bool:
        return self.kind in ("sequence", "cnn") and not self.labels

    @property
    def is_multilabel(self) -> bool:
        return self.task == "multilabel"

    @property
    def outputs(self) -> int:
        """Of a task's output layer; 0 if there is none."""
        return {"pretraining": 0, "features": 0, "span": 2}.get(self.kind, len(self.labels) or 1)

    def inputs(self, hidden: int) -> int:
        return len(CNN_WIDTHS) * CNN_FILTERS if self.kind == "cnn" else hidden


@dataclass(frozen=True)
class BertConfig:
    vocab_size: int
    layers: int
    hidden: int
    heads: int
    intermediate: int
    max_positions: int = 512
    segments: int = 2
    dropout: float = 0.1
    attention_dropout: float = 0.1
    norm_eps: float = 1e-12
    pad_id: int = 0
    head: Head = field(default_factory=Head)
    classifier_dropout: float | None = None  # before a task's output layer; None is `dropout`
    sentence_modules: "SentenceModules | None" = field(default=None, compare=False)  # written beside the model

    @property
    def padded_vocab_size(self) -> int:
        """Tensor cores need aligned rows. The padding exists only inside the model, and is never stored."""
        return -(-self.vocab_size // 64) * 64

    def workload(self, dtype: torch.dtype) -> Workload:
        dropout = max(self.dropout, self.attention_dropout)
        return Workload(self.hidden, self.heads, self.intermediate, self.padded_vocab_size, dropout, dtype)
