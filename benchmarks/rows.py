"""A batch of rows that both our model and `transformers` can be fed. Needs no shards and no tokenizer."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertforge.kernels.sequences import to_device
from bertforge.model.batch import Batch
from bertforge.model.config import ModelConfig
from bertforge.model.families.modernbert import ModernBertConfig
from bertforge.model.fp8 import fp8_scales
from bertforge.model.pretraining import PretrainingModel, loss_sums

LARGE = ModelConfig(30522, layers=24, hidden=1024, heads=16, intermediate=4096)
MODERN_LARGE = ModernBertConfig(50368, layers=28, hidden=1024, heads=16, intermediate=2624)
TOY = ModelConfig(200, layers=1, hidden=64, heads=1, intermediate=128)
MODERN_TOY = ModernBertConfig(200, layers=2, hidden=64, heads=1, intermediate=96, window=4)


@dataclass(frozen=True)
class Rows:
    ids: np.ndarray  # [tokens]
    lengths: np.ndarray
    b_starts: np.ndarray
    masked: np.ndarray  # on the flat token axis
    masked_ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def random(cls, count: int, seq_len: int, vocab_size: int, seed: int = 0, mask_rate: float = 0.15) -> "Rows":
        """Like Wikipedia's shards: rows fill 84% of `seq_len` on average."""
        rng = np.random.default_rng(seed)
        shortest = np.where(rng.random(count) < 0.15, 5, max(5, int(0.8 * seq_len)))
        lengths = rng.integers(shortest, seq_len + 1)
        ids = rng.integers(5, vocab_size, lengths.sum())
        masked = np.flatnonzero(rng.random(len(ids)) < mask_rate)
        return cls(ids, lengths, lengths // 2 + 1, masked, ids[masked], rng.integers(0, 2, count))

    @classmethod
    def from_arrow(cls, table: Any) -> "Rows":
        ids, positions, originals = (
            table[name].combine_chunks() for name in ("input_ids", "masked_positions", "masked_ids")
        )
        lengths = ids.value_lengths().to_numpy()
        masked = positions.flatten().to_numpy() + np.repeat(lengths.cumsum() - lengths, positions.value_lengths())
        columns = (ids.flatten(), lengths, table["b_start"], masked, originals.flatten(), table["next_sentence_label"])
        return cls(*(np.array(column, np.int64) for column in columns))

    def padded(self, device: torch.device, pairs: bool = True) -> dict[str, Tensor]:
        """Padded to the longest row: the arguments of `BertForPreTraining`, or without `pairs` of a masked LM."""
        columns = np.arange(self.lengths.max())
        real = columns < self.lengths[:, None]
        ids, labels, flat_labels = (
            np.zeros(real.shape, np.int64),
            np.full(real.shape, -100),
            np.full(len(self.ids), -100),
        )
        flat_labels[self.masked] = self.masked_ids
        ids[real], labels[real] = self.ids, flat_labels
        arrays = {"input_ids": ids, "attention_mask": real, "labels": labels}
        if pairs:
            arrays["token_type_ids"] = real & (columns >= self.b_starts[:, None])
            arrays["next_sentence_label"] = self.labels
        return {name: to_device(array.astype(np.int64), device) for name, array in arrays.items()}


def our_loss(model: PretrainingModel, rows: Rows, device: torch.device) -> Tensor:
    masked, masked_ids, labels = (to_device(array, device) for array in (rows.masked, rows.masked_ids, rows.labels))
    logits = model(Batch.of(rows.ids, rows.lengths, rows.b_starts, device), masked)
    losses, _ = loss_sums(model.kernels, logits, masked_ids, labels)
    return losses[0] / max(1, len(masked)) + losses[1] / len(labels)


def later_fp8_step(model: PretrainingModel, device: torch.device) -> AbstractContextManager[None]:
    """As any step but a run's first: its scales are known, and so the kernels cast. They are arbitrary."""
    scales = fp8_scales(model, device)
    scales.peaks[:] = 1
    return scales.step()


def peer_model(config: ModelConfig, **settings: Any) -> Any:
    """`transformers`' BERT or ModernBERT of the same sizes, with SDPA, and with its defaults but for `settings`."""
    import transformers

    settings |= {
        "vocab_size": config.vocab_size,
        "num_hidden_layers": config.layers,
        "hidden_size": config.hidden,
        "num_attention_heads": config.heads,
        "intermediate_size": config.intermediate,
        "attn_implementation": "sdpa",
    }
    if config.family == "modernbert":
        settings |= {f"{name}_token_id": config.cls_id for name in ("cls", "bos")}
        settings |= {f"{name}_token_id": config.sep_id for name in ("sep", "eos")}
        theirs = transformers.ModernBertConfig(pad_token_id=config.pad_id, **settings)
        return transformers.ModernBertForMaskedLM(theirs).train()
    return transformers.BertForPreTraining(transformers.BertConfig(**settings)).train()
