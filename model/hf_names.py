"""The one table between our parameters and Hugging Face's names and shapes."""

from dataclasses import dataclass

from bertforge.model.config import CNN_FILTERS, CNN_WIDTHS, BertConfig


@dataclass(frozen=True)
class HfTensor:
    """A Hugging Face tensor: the elements of one of our parameters from `start` on, when both are flattened."""

    name: str
    parameter: str
    shape: tuple[int, ...]
    start: int = 0

    @property
    def size(self) -> int:
        return self.shape[0] * (self.shape[1] if len(self.shape) > 1 else 1)

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def is_head(self) -> bool:
        return not self.parameter.startswith("encoder.")

    @property
    def is_layer_matrix(self) -> bool:
        return self.parameter.startswith("encoder.layers.") and len(self.shape) == 2

    @property
    def layer(self) -> int:
        """Of a tensor in one of the encoder's layers."""
        return int(self.parameter.split(".")[2])

    @property
    def is_for_pairs(self) -> bool:
        return self.parameter.startswith(("pooler.", "next_sentence."))


def hf_tensors(config: BertConfig) -> list[HfTensor]:
    """Covers every parameter once, but for the vocabulary's padding. The tied decoder is not stored."""
    hidden = config.hidden
    table: list[HfTensor] = []

    def linear(theirs: str, ours: str, outputs: int, inputs: int, part: int = 0) -> None:
        table.append(HfTensor(f"{theirs}.weight", f"{ours}.weight", (outputs, inputs), part * outputs * inputs))
        table.append(HfTensor(f"{theirs}.bias", f"{ours}.bias", (outputs,), part * outputs))

    def norm(theirs: str, ours: str) -> None:
        table.append(HfTensor(f"{theirs}.LayerNorm.weight", f"{ours}.weight", (hidden,)))
        table.append(HfTensor(f"{theirs}.LayerNorm.bias", f"{ours}.bias", (hidden,)))

    for theirs, ours, rows in (
        ("word", "tokens", config.vocab_size),
        ("position", "positions", config.max_positions),
        ("token_type", "segments", config.segments),
    ):
        name = f"bert.embeddings.{theirs}_embeddings.weight"
        table.append(HfTensor(name, f"encoder.embeddings.{ours}", (rows, hidden)))
    norm("bert.embeddings", "encoder.embeddings.norm")

    for layer in range(config.layers):
        theirs, ours = f"bert.encoder.layer.{layer}", f"encoder.layers.{layer}"
        for part, role in enumerate(("query", "key", "value")):
            linear(f"{theirs}.attention.self.{role}", f"{ours}.attention", hidden, hidden, part)
        linear(f"{theirs}.attention.output.dense", f"{ours}.attention_out", hidden, hidden)
        norm(f"{theirs}.attention.output", f"{ours}.attention_norm")
        linear(f"{theirs}.intermediate.dense", f"{ours}.mlp_up", config.intermediate, hidden)
        linear(f"{theirs}.output.dense", f"{ours}.mlp_down", hidden, config.intermediate)
        norm(f"{theirs}.output", f"{ours}.mlp_norm")

    head = config.head
    if head.is_pooled:
        linear("bert.pooler.dense", "pooler", hidden, hidden)
    if head.kind == "pretraining":
        linear("cls.predictions.transform.dense", "masked_token.transform", hidden, hidden)
        norm("cls.predictions.transform", "masked_token.norm")
        table.append(HfTensor("cls.predictions.bias", "masked_token.bias", (config.vocab_size,)))
        linear("cls.seq_relationship", "next_sentence", 2, hidden)
    for index, width in enumerate(CNN_WIDTHS if head.kind == "cnn" else ()):
        linear(f"cnn.width_{width}", f"convolutions.{index}", CNN_FILTERS, width * hidden)
    if head.outputs:
        name = {"span": "qa_outputs", "cnn": "cnn.classifier"}.get(head.kind, "classifier")
        linear(name, "output", head.outputs, head.inputs(hidden))
    return table


def count_parameters(config: BertConfig) -> int:
    return sum(tensor.size for tensor in hf_tensors(config))


def current_name(stored: str) -> str:
    """A stored tensor's name as today's BertForPreTraining spells it."""
    name = stored.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name
