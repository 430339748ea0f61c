"""A published BERT, cut down to the commonest tokens of its vocabulary.

With all 30,522, the vocabulary head is three quarters of BERT-Tiny's FLOPs, which flatters an objective without one.
"""

from pathlib import Path

import torch
import transformers

from bertforge.files import outputs


def with_small_vocabulary(name: str, out: Path, size: int = 8192) -> Path:
    """Google's vocabulary is sorted by frequency. Single characters stay, so that any ASCII word can be spelt."""
    if out.exists():
        return out
    tokenizer, model = transformers.BertTokenizer.from_pretrained(name), transformers.BertModel.from_pretrained(name)
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    usable = [at for at, token in enumerate(tokens) if token.isascii() and not token.startswith("[unused")]
    kept = sorted(sorted(usable, key=lambda at: len(tokens[at].removeprefix("##")) > 1)[:size])
    embeddings = model.embeddings.word_embeddings
    embeddings.weight, model.config.vocab_size = torch.nn.Parameter(embeddings.weight[kept]), size
    with outputs.new_folder(out) as folder:
        model.save_pretrained(folder)
        vocab = {tokens[old]: new for new, old in enumerate(kept)}
        transformers.BertTokenizer(vocab, do_lower_case=True).save_pretrained(folder)
    return out
