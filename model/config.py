"""A BERT's sizes."""

from dataclasses import dataclass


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
    def head_dim(self) -> int:
        return self.hidden // self.heads
