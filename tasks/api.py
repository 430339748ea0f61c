"""A BERT from Python. Imports neither Hydra, Beam nor DeepSpeed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bertforge.files import keys
from bertforge.files.errors import UserError
from bertforge.tasks.commands.embed import in_chunks
from bertforge.tasks.commands.fill_mask import MaskFiller
from bertforge.tasks.data.examples import Dataset, Example
from bertforge.tasks.data.rows import device_of, truncated_rows
from bertforge.tasks.features import FEATURES, Featurizer
from bertforge.tasks.kinds.tag_files import example_of_text
from bertforge.tasks.scoring import Predictor
from bertforge.tasks.settings import FeatureSettings, InferenceSettings, TaskSettings
from bertforge.tasks.trained import TrainedModel

__all__ = ["Bert", "Encoding", "UserError"]


@dataclass(frozen=True)
class Encoding:
    """As `transformers` gives them, on the CPU, with zeros as padding."""

    input_ids: Tensor  # [texts, longest]
    attention_mask: Tensor  # [texts, longest]
    last_hidden_state: Tensor  # [texts, longest, hidden]
    pooler_output: Tensor | None  # [texts, hidden]; None if the model has no pooler
    hidden_states: tuple[Tensor, ...]  # the embeddings, then each layer's output
    truncated: int  # texts that lost tokens


def _listed(texts: str | Sequence[Any], count: int | None = None) -> list[Any]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    if not listed or count not in (None, len(listed)):
        raise UserError(
            f"got {len(listed)} texts. Give {'at least one' if count is None else f'{count}, one for each'}."
        )
    return listed


class Bert:
    """`init` is a finished run, a checkpoint, a Hugging Face folder or a Hub name."""

    def __init__(
        self, init: str | os.PathLike, device: str = "auto", kernels: str = "auto", precision: str = "fp32"
    ) -> None:
        self._machine = InferenceSettings(os.fspath(init), device, kernels, precision)
        keys.check(self._machine)
        self._trained: TrainedModel = TrainedModel.open(self._machine.init)

    @cached_property
    def _encoder(self) -> Any:
        return self._trained.load(FEATURES, self._machine)

    @cached_property
    def _has_pooler(self) -> bool:
        return not self._trained.lacking(FEATURES)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._trained, TaskSettings(), self._machine)

    @cached_property
    def _filler(self) -> MaskFiller:
        return MaskFiller(self._trained, self._machine)

    @torch.no_grad()
    def encode(self, texts: Sequence[str], pairs: Sequence[str] | None = None, max_len: int | None = None) -> Encoding:
        texts, model = _listed(texts), self._encoder
        seconds = None if pairs is None else _listed(pairs, len(texts))
        rows = truncated_rows(texts, seconds, self._trained.tokenizer, self._trained.max_len(max_len))
        states, pooled = [], []
        for chosen in rows.in_batches(device_of(model)):
            batch = rows.batch(chosen, device_of(model))
            layers = list(model.encoder.states(batch))
            states.append([state.float().cpu() for state in layers])
            pooled.append(model.pool(layers[-1], batch).float().cpu())

        def padded(flat: Tensor, filling: int = 0) -> Tensor:
            return pad_sequence(list(flat.split(rows.lengths.tolist())), batch_first=True, padding_value=filling)

        hidden = tuple(padded(torch.cat(layer)) for layer in zip(*states, strict=True))
        ids = torch.from_numpy(rows.ids.astype(np.int64))
        inputs = padded(ids, self._trained.tokenizer.pad), padded(torch.ones_like(ids))
        return Encoding(*inputs, hidden[-1], torch.cat(pooled) if self._has_pooler else None, hidden, rows.truncated)

    def embed(
        self, texts: Sequence[str], layers: Sequence[int] = (-1,), combine: str = "concat", pooling: str = "mean"
    ) -> np.ndarray:
        """[texts, width], with the keys of `bertforge embed`."""
        settings = FeatureSettings(layers=list(layers), combine=combine, pooling=pooling)
        keys.check(settings)
        featurize = Featurizer(self._trained, settings)
        return np.concatenate([featurize(self._encoder, chunk).vectors for chunk in in_chunks(_listed(texts))])

    def fill_mask(self, text: str, top: int = 5) -> list[list[tuple[str, float]]]:
        """For each [MASK], the likeliest (token, probability)."""
        return self._filler.fill(self._filler.encode("text", text), top)

    def predict(self, texts: Sequence[str], pairs: Sequence[Any] | None = None) -> list[dict[str, Any]]:
        """A row of `bertforge predict` for each text. `pairs` are the second texts, contexts or lists of endings."""
        texts, task = _listed(texts), self._predictor.task
        if pairs is None and task.name in ("squad", "choice"):
            raise UserError(f"task={task.name} takes a second argument: the contexts, or the lists of endings.")
        seconds = [[] for _ in texts] if pairs is None else [_listed(one) for one in _listed(pairs, len(texts))]
        if len({len(own) for own in seconds}) > 1:
            raise UserError("the lists of endings differ in length. Give every text the same number.")
        examples = [
            example_of_text(number, text)
            if task.name == "ner"
            else Example(number, (text, *own), details={"id": None, "may_abstain": False})
            for number, (text, own) in enumerate(zip(texts, seconds, strict=True), 1)
        ]
        predictions, _ = self._predictor.predict(Dataset("texts", examples, "number"))
        return [task.written(*one, self._predictor.head)[0] for one in zip(examples, predictions, strict=True)]
