"""`bertforge fill-mask`: the likeliest tokens for each [MASK] in a text."""

from pathlib import Path

import numpy as np
import torch

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.text import read_lines
from bertforge.kernels.backend import select_kernels
from bertforge.kernels.devices import claim_device, device_type
from bertforge.kernels.sequences import to_device
from bertforge.model import huggingface
from bertforge.model.batch import Batch
from bertforge.model.pretraining import BertForPretraining
from bertforge.model.published import published_tensors
from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.tokenizer import SPECIAL_TOKENS, Tokenizer, load_tokenizer
from bertforge.tasks.settings import FillMaskSettings

MASK = SPECIAL_TOKENS["mask"]


def _texts(settings: FillMaskSettings) -> dict[str, str]:
    """Each text, under the words that say where it came from."""
    if settings.text is not None and settings.input is None:
        return {"text": settings.text}
    if settings.text is not None or settings.input is None:
        raise UserError(f'give either text="a {MASK} to fill" or input=FILE.')
    lines = read_lines(Path(settings.input).expanduser())
    if not any(map(str.strip, lines)):
        raise UserError(f"input={settings.input} is empty. Give one text a line.")
    return {f"{settings.input}, line {number}": line for number, line in enumerate(lines, 1) if line.strip()}


def _encode(place: str, text: str, tokenizer: Tokenizer, longest: int) -> np.ndarray:
    if MASK not in text:
        raise UserError(f"{place}: there is no {MASK}. Write it, in capitals, where a token is to be filled in.")
    ids, lengths = tokenizer.encode(text.split(MASK))
    row = np.insert(ids, offsets_of(lengths), [tokenizer.cls, *[tokenizer.mask] * (len(lengths) - 1), tokenizer.sep])
    if len(row) > longest:
        raise UserError(f"{place}: {len(row)} tokens, but the model has only {longest} positions. Shorten the text.")
    return row


def run(settings: FillMaskSettings) -> None:
    texts = _texts(settings)
    source = ModelSource(settings.init, "init")
    config, tokenizer = huggingface.read_config(source), load_tokenizer(source)
    if len(tokenizer) > config.vocab_size:
        raise UserError(f"{source}: its tokenizer has more pieces than its model. Restore the folder from its source.")
    rows = [_encode(place, text, tokenizer, config.max_positions) for place, text in texts.items()]
    weights = huggingface.read_weights(source, config)
    if any(tensor.name not in weights and not tensor.is_for_pairs for tensor in published_tensors(config)):
        raise UserError(f"{source} has no masked-LM head. Use a pretrained model, not a fine-tuned one.")

    device = claim_device(device_type(settings.device), 0)
    kernels = select_kernels(settings.kernels, config.workload(torch.float32), device)
    model = BertForPretraining(config, kernels)
    huggingface.set_weights(model, weights)
    model.to(device).eval()
    for text, row in zip(texts.values(), rows, strict=True):
        length = np.array([len(row)])
        with torch.no_grad():
            masked = to_device(np.flatnonzero(row == tokenizer.mask), device)
            logits, _ = model(Batch.of(row, length, length, device), masked)
        best = logits.softmax(-1)[:, : len(tokenizer)].topk(min(settings.top, len(tokenizer)))
        print(text)
        for chances, ids in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            print("  " + "  ".join(f"{tokenizer.pieces[i]} {p:.4f}" for i, p in zip(ids, chances, strict=True)))
