"""Training a WordPiece vocabulary, with the same ids on every run."""

from collections import Counter
from collections.abc import Iterable, Mapping

import tokenizers

from bertforge.preprocessing.tokenizer import CONTINUATION, SPECIAL_TOKENS, Tokenizer, wordpiece

_COVERAGE = 0.9995


def _choose_alphabet(backend: tokenizers.Tokenizer, raw_counts: Mapping[str, int], size: int) -> dict[str, bool]:
    """The characters to keep, and for each whether it can continue a word.

    Rare characters get an eighth of the vocabulary; a large script may take up to three quarters to be covered.
    """
    counts: Counter[str] = Counter()
    for raw, count in raw_counts.items():
        for character in "".join(backend.normalizer.normalize_str(raw).split()):
            counts[character] += count
    alphabet: dict[str, bool] = {}
    total, covered, cost = counts.total(), 0, 0
    for character in sorted(counts, key=lambda character: (-counts[character], character)):
        continues = len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(f"a{character}"))) == 1
        cost += 1 + continues
        if cost > (size * 3 // 4 if covered < _COVERAGE * total else size // 8):
            break
        alphabet[character] = continues
        covered += counts[character]
    return alphabet


def train_wordpiece(
    texts: Iterable[list[str]], character_counts: Mapping[str, int], size: int, lowercase: bool
) -> Tokenizer:
    backend = wordpiece([], lowercase)
    alphabet = _choose_alphabet(backend, character_counts, size)
    # The trainer numbers the "##" characters in hash order, and breaks ties by number. Giving them up front, as if they
    # were special, makes it repeatable; the vocabulary is then rebuilt with them as ordinary pieces.
    continuations = [CONTINUATION + character for character in sorted(alphabet) if alphabet[character]]
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=[*SPECIAL_TOKENS.values(), *continuations],
        initial_alphabet=list(alphabet),
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    ids = backend.get_vocab()
    return Tokenizer(wordpiece(sorted(ids, key=ids.__getitem__)[:size], lowercase))
