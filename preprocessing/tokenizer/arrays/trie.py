"""WordPiece for many words of ASCII letters and digits at once. It gives the ids of `tokenizers`' model, far sooner.

All the words walk down a trie of the tokens together, a letter at a time, and each takes the longest token on its way.
"""

import string
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.tokenizer.bulk import Encoded, in_lines

_NOWHERE, _WORD_ROOT, _CONTINUATION_ROOT = range(3)  # nodes
_ALPHABET = (" " + string.digits + string.ascii_letters).encode()  # a space ends each word, and leads nowhere
_LETTER_NUMBERS = bytes.maketrans(_ALPHABET, bytes(range(len(_ALPHABET))))
_WORDS_AT_ONCE, _BYTES_AT_ONCE = 1 << 15, 1 << 19


def _numbered(text: str) -> np.ndarray:
    return np.frombuffer(text.encode().translate(_LETTER_NUMBERS), np.uint8)


class Trie:
    def __init__(self, vocabulary: Mapping[str, int], continuation: str, unknown: int) -> None:
        spelt = [(token, index, _WORD_ROOT) for token, index in vocabulary.items()]
        spelt += [
            (token.removeprefix(continuation), index, _CONTINUATION_ROOT)
            for token, index, _ in spelt
            if token.startswith(continuation)
        ]
        spelt = [one for one in spelt if one[0].isascii() and one[0].isalnum()]
        letters = _numbered("".join(f"{text} " for text, _, _ in spelt))
        sizes, ids, nodes = np.array([(len(text), *others) for text, *others in spelt], np.int64).reshape(-1, 3).T
        places = offsets_of(sizes + 1)[:-1]

        # By node: the edge that leads to it, and the id and the length of the longest token on the way there.
        edges, best = [np.zeros(3, np.int64)], np.zeros((3, 2), np.int32)
        for depth in range(1, sizes.max(initial=0) + 1):
            new, which = np.unique(nodes * len(_ALPHABET) + letters[places], return_inverse=True)
            edges.append(new)
            nodes, best = len(best) + which, np.concatenate([best, best[new // len(_ALPHABET)]])
            best[nodes[sizes == depth], 0], best[nodes[sizes == depth], 1] = ids[sizes == depth], depth
            sizes, ids, nodes, places = (column[sizes > depth] for column in (sizes, ids, nodes, places + 1))
        self._next = np.zeros(len(best) * len(_ALPHABET), np.int32)
        self._next[np.concatenate(edges)[3:]] = np.arange(3, len(best))
        self._best, self._unknown = best, unknown

    def _longest(self, letters: np.ndarray, places: np.ndarray, root: int) -> np.ndarray:
        """The ids and the lengths of the longest tokens that start at these places. A length of 0 means none."""
        nodes, walking = np.full(len(places), root, np.int32), np.arange(len(places))
        deepest = nodes.copy()
        while len(walking):
            nodes = self._next.take(nodes * len(_ALPHABET) + letters.take(places))
            going = np.flatnonzero(nodes != _NOWHERE)
            nodes, walking, places = nodes.take(going), walking.take(going), places.take(going) + 1
            deepest[walking] = nodes
        return self._best.take(deepest, axis=0).T

    def _encode_line(self, letters: np.ndarray) -> Encoded:
        bounds = np.append(0, np.flatnonzero(letters == 0) + 1)
        found = np.full(len(letters), -1, np.int32)  # each id lies at its token's first letter
        places, root = bounds[:-1], _WORD_ROOT
        while len(places):
            ids, sizes = self._longest(letters, places, root)
            found[places] = ids
            for word in np.searchsorted(bounds, places[sizes == 0], side="right") - 1:
                found[bounds[word] : bounds[word + 1]] = -1
                found[bounds[word]] = self._unknown
            places, root = places + sizes, _CONTINUATION_ROOT
            places = places[(sizes > 0) & (letters.take(places) != 0)]
        opens_token = np.flatnonzero(found >= 0)
        return found[opens_token], np.diff(np.searchsorted(opens_token, bounds))

    def encode(self, words: pa.Array, dtype: type) -> Encoded:
        lines = in_lines(words, " ", _WORDS_AT_ONCE, _BYTES_AT_ONCE).to_pylist()
        ids, lengths = zip(*(self._encode_line(_numbered(f"{line} ")) for line in lines), strict=True)
        return np.concatenate(ids).astype(dtype), np.concatenate(lengths)
