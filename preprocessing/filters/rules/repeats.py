"""How much of a text repeats itself: in lines, and in runs of words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bertforge.preprocessing.filters.rules.words import Words


def repeated(parts: Sequence[str]) -> tuple[int, int]:
    """The number of the parts that equal an earlier one, and of their characters."""
    different = set(parts)
    if len(different) == len(parts):
        return 0, 0
    return len(parts) - len(different), sum(map(len, parts)) - sum(map(len, different))


@dataclass
class Ngrams:
    """The runs of `n` words that their text has more than once, in the order in which they stand."""

    words: Words
    n: int
    places: np.ndarray  # of its first word
    groups: np.ndarray  # the same for the same run in the same text
    counts: np.ndarray  # how often its text has it

    def _lengths(self) -> np.ndarray:
        return self.words.offsets[self.places + self.n] - self.words.offsets[self.places]

    def top_characters(self) -> np.ndarray:
        """By text: the characters in all the occurrences of its commonest run, with the spaces within them."""
        texts, most = self.words.texts[self.places], np.zeros(len(self.words.counts), np.int64)
        np.maximum.at(most, texts, self.counts)
        commonest = np.flatnonzero(self.counts == most[texts])
        firsts = commonest[np.diff(texts[commonest], prepend=-1) > 0]
        most[texts[firsts]] *= self._lengths()[firsts] + self.n - 1
        return most

    def repeated_characters(self, of_interest: np.ndarray) -> np.ndarray:
        """By text: the characters in repeats that do not overlap, read from the left, without spaces.

        That reading is a loop, so a text gets 0 if it cannot exceed its entry in `of_interest`.
        """
        texts, lengths = self.words.texts[self.places], self._lengths()
        at_most = np.bincount(texts, lengths * (1 - 1 / self.counts), len(of_interest)) + 1
        chosen = (at_most > of_interest)[texts]
        characters, seen, free_from = [0] * len(of_interest), set(), 0
        columns = (column[chosen].tolist() for column in (self.places, self.groups, texts, lengths))
        for place, group, text, length in zip(*columns, strict=True):
            if place >= free_from:
                if group in seen:
                    characters[text] += length
                    free_from = place + self.n
                seen.add(group)
        return np.array(characters)


def repeated_ngrams(words: Words, longest: int) -> Iterator[Ngrams]:
    """For n from 1 up. A run repeats only if the two shorter runs in it do, so each round has less to look at."""
    places, groups = np.arange(len(words.texts)), words.texts
    for n in range(1, longest + 1):
        keys = groups * len(words.texts) + words.ids[places + n - 1]
        groups = pa.array(keys).dictionary_encode().indices.to_numpy().astype(np.int64)
        counts = np.bincount(groups)[groups]
        repeats = np.flatnonzero(counts > 1)
        places, groups = places[repeats], groups[repeats]
        yield Ngrams(words, n, places, groups, counts[repeats])
        goes_on = np.flatnonzero((np.diff(places) == 1) & (np.diff(words.texts[places]) == 0))
        places, groups = places[goes_on], groups[goes_on]
