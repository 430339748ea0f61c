"""The encoder with its two pretraining heads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertforge.kernels.backend import TORCH, Kernels
from bertforge.model.batch import Batch
from bertforge.model.config import BertConfig
from bertforge.model.encoder import Dense, Encoder, Norm


class MaskedTokenHead(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels, token_embeddings: nn.Parameter) -> None:
        super().__init__()
        self.transform = Dense(config.hidden, config.hidden)
        self.norm = Norm(config, kernels)
        self.decoder = token_embeddings
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.norm(F.gelu(self.transform(x))), self.decoder, self.bias)


class BertForPretraining(nn.Module):
    def __init__(self, config: BertConfig, kernels: Kernels = TORCH) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config, kernels)
        self.pooler = Dense(config.hidden, config.hidden)
        self.masked_token = MaskedTokenHead(config, kernels, self.encoder.embeddings.tokens)
        self.next_sentence = Dense(config.hidden, 2)

    def forward(self, batch: Batch, masked: Tensor) -> tuple[Tensor, Tensor]:
        """Logits: [masked, vocabulary] for the tokens at `masked` on the flat axis, and [sequences, 2] for pairs."""
        x = self.encoder(batch)
        pooled = torch.tanh(self.pooler(x.index_select(0, batch.sequences.offsets[:-1])))
        return self.masked_token(x.index_select(0, masked)), self.next_sentence(pooled)
