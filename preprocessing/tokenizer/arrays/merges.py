"""Byte-level BPE for many words at once. It gives the ids of `tokenizers`' model in a third of the time.

Each round makes one merge in every word of the greatest length, so those words are as long as the next ones after it.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from bertforge.preprocessing.ragged import take_ranges

_PLACE_BITS, _RANK_BITS, _ID_BITS = 6, 21, 21
LONGEST = 1 << _PLACE_BITS  # bytes in a word
_NO_MERGE, _END = (1 << _RANK_BITS) - 1, (1 << _ID_BITS) - 1  # a rank, and the id that stands after each word
MOST_IDS = min(_NO_MERGE, _END)  # and merges
_FREE, _ODD_NUMBER = -1, np.uint64(0x9E3779B97F4A7C15)
_WORDS_AT_ONCE = 1 << 15


class Merges:
    def __init__(self, vocabulary: Mapping[str, int], merges: Sequence[Sequence[str]], letters: str) -> None:
        """`letters` spells each byte. No word may hold a byte that the vocabulary lacks."""
        ids = [(vocabulary[left], vocabulary[right], vocabulary[left + right]) for left, right in merges]
        lefts, rights, self._merged = np.array(ids, np.int32).reshape(-1, 3).T
        self._byte_ids = np.array([vocabulary.get(letter, _END) for letter in letters], np.int32)
        # A hash table with linear probing, of each pair and its rank in one number.
        self._bits = (4 * len(merges) + 1).bit_length()
        self._table = np.full(1 << self._bits, _FREE, np.int64)
        pairs, slots = self._slots(lefts, rights)
        entries = pairs << _RANK_BITS | np.arange(len(pairs))
        while len(entries):
            is_free = self._table[slots] == _FREE
            self._table[slots[is_free]] = entries[is_free]
            is_left = self._table[slots] != entries
            entries, slots = entries[is_left], (slots[is_left] + 1) % len(self._table)
        self._byte_ranks = self._ranks(np.repeat(self._byte_ids, 256), np.tile(self._byte_ids, 256))

    def _slots(self, lefts: np.ndarray, rights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pairs = lefts.astype(np.int64) << _ID_BITS | rights
        return pairs, (pairs.view(np.uint64) * _ODD_NUMBER >> 64 - self._bits).view(np.int64)

    def _ranks(self, lefts: np.ndarray, rights: np.ndarray) -> np.ndarray:
        pairs, slots = self._slots(lefts, rights)
        entries = self._table.take(slots)
        unsettled = np.flatnonzero((entries >> _RANK_BITS != pairs) & (entries != _FREE))
        while len(unsettled):
            slots[unsettled] += 1
            entries[unsettled] = found = self._table.take(slots[unsettled], mode="wrap")
            unsettled = unsettled[(found >> _RANK_BITS != pairs[unsettled]) & (found != _FREE)]
        return (entries & _NO_MERGE).astype(np.int32)  # which a free slot's bits give too

    def _unmerged(self, spelt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bytes [length, words] -> ids [length + 1, words], and the rank of each with the next, [length, words]."""
        ids, ranks = (
            np.full((len(spelt) + 1, spelt.shape[1]), _END, np.int32),
            np.full(spelt.shape, _NO_MERGE, np.int32),
        )
        ids[:-1] = self._byte_ids.take(spelt)
        ranks[:-1] = self._byte_ranks.take(spelt[:-1].astype(np.intp) << 8 | spelt[1:])
        return ids, ranks

    def _merge(self, ids: np.ndarray, ranks: np.ndarray, best: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`best` has each word's lowest rank, and in its low bits the first place with that rank."""
        place, merged, words = best % LONGEST, self._merged.take(best >> _PLACE_BITS), len(best)
        moves = np.arange(len(ranks), dtype=np.int32)[:, None] > place
        ids = ids[:-1] + moves * (ids[1:] - ids[:-1])
        ranks = ranks[:-1] + moves[:-1] * (ranks[1:] - ranks[:-1])
        # Before a word's first place, the indexes wrap round to its end, which merges with nothing.
        flat_ids, flat_ranks, at = ids.reshape(-1), ranks.reshape(-1), place * words + np.arange(words)
        flat_ids[at] = merged
        flat_ranks[at] = self._ranks(merged, flat_ids.take(at + words))
        flat_ranks[at - words] = self._ranks(flat_ids.take(at - words), merged)
        return ids, ranks

    def _encode_some(self, data: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        longest = int(sizes.max())
        found, lengths = np.empty(starts[-1] + sizes[-1] - starts[0], np.int32), np.zeros(len(starts), np.int64)
        words, (ids, ranks) = np.zeros(0, np.intp), self._unmerged(np.zeros((longest, 0), np.uint8))
        for length in range(longest, 0, -1):
            places, new = np.arange(length, dtype=np.int32)[:, None], np.flatnonzero(sizes == length)
            new_ids, new_ranks = self._unmerged(data.take(starts[new] + places))
            words, ids, ranks = np.append(words, new), np.hstack([ids, new_ids]), np.hstack([ranks, new_ranks])
            best = (ranks << _PLACE_BITS | places).min(axis=0)
            is_done = best >> _PLACE_BITS == _NO_MERGE
            done, going = np.flatnonzero(is_done), np.flatnonzero(~is_done)
            found[starts[words[done]] - starts[0] + places] = ids[:-1].take(done, axis=1)
            lengths[words[done]], words = length, words[going]
            ids, ranks = self._merge(ids.take(going, axis=1), ranks.take(going, axis=1), best[going])
        return take_ranges(found, starts - starts[0], lengths), lengths

    def encode(self, data: np.ndarray, offsets: np.ndarray, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        """The words' ids end to end, and each word's length. They have from 1 to `LONGEST` bytes."""
        ids: list[np.ndarray] = [np.zeros(0, dtype)]
        lengths = [np.zeros(0, np.int64)]
        for at in range(0, len(offsets) - 1, _WORDS_AT_ONCE):
            own = offsets[at : at + _WORDS_AT_ONCE + 1]
            own_ids, own_lengths = self._encode_some(data, own[:-1], np.diff(own))
            ids.append(own_ids.astype(dtype))
            lengths.append(own_lengths)
        return np.concatenate(ids), np.concatenate(lengths)
