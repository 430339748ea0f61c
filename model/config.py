"""A BERT's sizes."""

from dataclasses import dataclass

import torch

from bertforge.kernels.self_check import Workload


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

    @property
    def padded_vocab_size(self) -> int:
        """Tensor cores need aligned rows. The padding exists only inside the model, and is never stored."""
        return -(-self.vocab_size // 64) * 64

    def workload(self, dtype: torch.dtype) -> Workload:
        dropout = max(self.dropout, self.attention_dropout)
        return Workload(self.hidden, self.heads, self.intermediate, self.padded_vocab_size, dropout, dtype)
