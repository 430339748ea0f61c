"""Starting weights with which attention already finds a token's neighbours. They depend on no text.

From random weights, a BERT spends its first millions of tokens on discovering word order. Here a few dimensions of the
position embeddings are waves, in which "one token further" is the same rotation everywhere. Two heads of each lower
layer have that rotation between their queries and keys.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bertforge.model.config import BertConfig
from bertforge.model.layers import INITIAL_DEVIATION, initial_weight

_WAVES, _FASTEST_WAVE, _WAVE_RANGE = 8, 2.2, 30  # radians a token, so periods of 3 to 56 tokens
_WAVE_SHARE = 0.65  # of an embedding's squared length
_NEIGHBOUR_SCORE = 23  # before the softmax
# Both are divided by the root of the width. Larger than usual, so that what a head finds reaches the logits at once.
_VALUE_DEVIATION, _OUTPUT_SCALE = 0.57, 34


def _rotation(angles: Tensor) -> Tensor:
    """Advances [sines, cosines] by these angles."""
    cos, sin = angles.cos().diag(), angles.sin().diag()
    return torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])


def neighbour_start(config: BertConfig, offsets: Sequence[int] = (1, -1)) -> dict[str, Tensor]:
    """The tensors that differ from the paper's start. Head n of a layer looks `offsets[n]` tokens ahead."""
    hidden, head_size = config.hidden, config.hidden // config.heads
    count = min(_WAVES, head_size // 2)
    speeds, width = _FASTEST_WAVE * _WAVE_RANGE ** -(torch.arange(count) / count), 2 * count
    angles, positions = torch.arange(config.max_positions)[:, None] * speeds, torch.zeros(config.max_positions, hidden)
    height = INITIAL_DEVIATION * (_WAVE_SHARE / (1 - _WAVE_SHARE) * hidden / max(count, 1)) ** 0.5
    positions[:, :width] = height * torch.cat([angles.sin(), angles.cos()], 1)
    weights = {
        "bert.embeddings.position_embeddings.weight": positions,
        "bert.embeddings.token_type_embeddings.weight": torch.zeros(config.segments, hidden),
        "cls.predictions.transform.LayerNorm.weight": torch.full((hidden,), _OUTPUT_SCALE / hidden**0.5),
    }
    gain = (_NEIGHBOUR_SCORE * head_size**0.5 / (_WAVE_SHARE * hidden)) ** 0.5
    larger = _VALUE_DEVIATION / hidden**0.5 / INITIAL_DEVIATION
    # Not in the upper half: with all its heads taken, BERT-Tiny's next-sentence prediction stays near chance.
    for layer in range(-(-config.layers // 2)):
        query, key, value, output = (initial_weight(hidden, hidden).detach() for _ in range(4))
        for first, offset in zip(range(0, hidden, head_size), offsets, strict=False):
            query[first : first + width, :width] += gain * _rotation(offset * speeds)
            key[first : first + width, :width] += gain * torch.eye(width)
        own = {"self.query": query, "self.key": key, "self.value": larger * value, "output.dense": larger * output}
        weights |= {f"bert.encoder.layer.{layer}.attention.{name}.weight": one for name, one in own.items()}
    return weights
