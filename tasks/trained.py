"""A trained model as `init=` names it: its config and tokenizer, and the model itself ready for inference."""

import dataclasses
import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.text import read_json
from bertforge.kernels.selection.backend import select_kernels
from bertforge.kernels.selection.devices import DTYPES, claim_device, device_type
from bertforge.model import huggingface
from bertforge.model.config import BertConfig, Head
from bertforge.model.hf_names import hf_tensors
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from bertforge.tasks.settings import InferenceSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    source: ModelSource
    config: BertConfig
    tokenizer: Tokenizer

    @classmethod
    def open(cls, name: str) -> Any:
        source = ModelSource(name, "init")
        trained = cls(source, huggingface.read_config(source), load_tokenizer(source))
        if len(trained.tokenizer) > trained.config.vocab_size:
            raise UserError(f"{source}: its tokenizer has more tokens than its model. Restore it from its source.")
        return trained

    @cached_property
    def longest_trained(self) -> int:
        path = self.source.find("tokenizer_config.json")
        stated = read_json(path).get("model_max_length") if path else None
        return int(min(stated or self.config.max_positions, self.config.max_positions))

    def max_len(self, wanted: int | None, usual: int | None = None) -> int:
        if wanted is None:
            return min(usual or self.longest_trained, self.longest_trained)
        if wanted > self.config.max_positions:
            raise UserError(f"max_len={wanted}, but {self.source} has {self.config.max_positions} positions. Lower it.")
        if wanted > self.longest_trained:
            log.warning(
                "max_len=%d, but %s was trained on %d tokens at most", wanted, self.source, self.longest_trained
            )
        return wanted

    def lacking(self, head: Head) -> list[str]:
        """The tensors of that head which the model does not have."""
        config = dataclasses.replace(self.config, head=head)
        weights = huggingface.read_weights(self.source, config)
        return [tensor.name for tensor in hf_tensors(config) if tensor.name not in weights]

    def load(self, head: Head, settings: InferenceSettings) -> Any:
        config, dtype = dataclasses.replace(self.config, head=head), DTYPES[settings.precision]
        device = claim_device(device_type(settings.device), 0)
        kernels = select_kernels(settings.kernels, config.workload(dtype), device)
        with torch.random.fork_rng(devices=[]):  # a caller's random numbers are its own
            model = huggingface.build_model(config, kernels, huggingface.read_weights(self.source, config))
        return model.to(device, dtype).eval().requires_grad_(False)
