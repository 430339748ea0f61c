"""`init=`: a trained model to go on from, and how it must grow to fit this run."""

from dataclasses import dataclass

from torch import Tensor

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.text import read_json
from bertforge.model import huggingface
from bertforge.model.config import BertConfig
from bertforge.model.growing import grow_weights
from bertforge.preprocessing.tokenizer import CONTINUATION, Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Origin:
    source: ModelSource
    config: BertConfig
    tokenizer: Tokenizer

    @classmethod
    def open(cls, name: str) -> "Origin":
        source = ModelSource(name, "init")
        origin = cls(source, huggingface.read_config(source), load_tokenizer(source))
        if len(origin.tokenizer) > origin.config.vocab_size:
            raise UserError(f"{source}: its tokenizer has more pieces than its model. Restore it from its source.")
        return origin

    def longest_trained(self) -> int:
        path = self.source.find("tokenizer_config.json")
        stated = read_json(path).get("model_max_length") if path else None
        return int(min(stated or self.config.max_positions, self.config.max_positions))

    def new_ids(self, tokenizer: Tokenizer) -> list[int] | None:
        """The pieces that `tokenizer` appends or puts in unused places; None if it differs in any other way."""
        old, new = self.tokenizer, tokenizer
        if not (old.is_wordpiece and new.is_wordpiece):
            return [] if new.fingerprint == old.fingerprint else None
        if new.normalization != old.normalization or len(new) < len(old):
            return None
        changed = [index for index, piece in enumerate(old.pieces) if new.pieces[index] != piece]
        if not all(old.pieces[index].startswith("[unused") for index in changed):
            return None
        return [*changed, *range(len(old), len(new))]

    def weights(self, config: BertConfig, tokenizer: Tokenizer) -> dict[str, Tensor]:
        """A new piece starts as the mean of the old pieces that spelt it."""
        spellings = {}
        for index in self.new_ids(tokenizer) or []:
            text = tokenizer.pieces[index].removeprefix(CONTINUATION)
            spellings[index] = self.tokenizer.encode([text])[0].tolist() or [self.tokenizer.unk]
        return grow_weights(huggingface.read_weights(self.source, self.config), config, spellings)
