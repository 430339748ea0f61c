"""Near-copies of real text at a known similarity. That is computed on the text, with no code of `dedup=near`."""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

_HAN = "\u3400-\u9fff"
_WORD = re.compile(rf"[{_HAN}]|[^\W_{_HAN}]+")
_TOLERANCE = 0.005
Shingles = set[tuple[str, ...]]


def shingles_of(text: str) -> Shingles:
    """Word 5-grams in lower case. A Han character is a word, and numbers stay as they are."""
    words = _WORD.findall(text.lower())
    return set(zip(*(words[at:] for at in range(5)), strict=False))


def jaccard(first: Shingles, second: Shingles) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared) if shared else 0.0


def _edit(parts: list[str], words: Sequence[str], size: int, rng: random.Random) -> None:
    """Replaces, deletes or inserts a run of up to `size` words. Odd `parts` are words."""
    at, count = 1 + 2 * rng.randrange(len(parts) // 2), rng.randint(1, size)
    new = [part for _ in range(count) for part in (rng.choice(words), " ")]
    removed, added = rng.choice([(count, new), (count, []), (0, new)])
    parts[at : at + 2 * removed] = added


def near_copy(text: str, similarity: float, words: Sequence[str], rng: random.Random) -> str | None:
    """Within 0.005 of `similarity`, by random edits. None if the text is too short for that."""
    own, parts, reached = shingles_of(text), re.split(f"({_WORD.pattern})", text), 1.0
    size, misses = rng.choice([1, 1, 5, 20]), 0  # scattered words, phrases or sentences
    while misses < 30 and len(parts) > 10:
        edited = parts.copy()
        for _ in range(max(1, int((reached - similarity) * len(own) / (size + 10)))):
            _edit(edited, words, size, rng)
        found = jaccard(own, shingles_of("".join(edited)))
        if abs(found - similarity) <= _TOLERANCE:
            return "".join(edited)
        if found > similarity:
            parts, reached = edited, found
        else:
            size, misses = max(size // 2, 1), misses + 1
    return None


def words_in(texts: Iterable[str]) -> list[str]:
    return [word for text in texts for word in _WORD.findall(text)]


def closest_earlier(texts: Sequence[str], wanted: Iterable[int]) -> dict[int, tuple[float, int]]:
    """For each of the wanted texts, the greatest similarity to an earlier one, and which that is. It is exact."""
    shingles = {index: shingles_of(texts[index]) for index in wanted}
    holders = defaultdict(list)
    for index, own in shingles.items():
        for shingle in own:
            holders[shingle].append(index)
    closest = dict.fromkeys(shingles, (0.0, -1))
    for earlier, text in enumerate(texts):
        own = shingles_of(text)
        for index, shared in Counter(index for shingle in own & holders.keys() for index in holders[shingle]).items():
            if earlier < index:
                closest[index] = max(closest[index], (shared / (len(own) + len(shingles[index]) - shared), earlier))
    return closest


def write_texts(path: Path, texts: Iterable[str]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def documents_in(shards: Path, split: str, file_sizes: Sequence[int]) -> np.ndarray:
    """By document of the corpus, whether the split has it. `file_sizes` are in documents."""
    read = json.loads((shards / "manifest.json").read_text())["corpus"]["documents"]
    assert read == sum(file_sizes), f"{read} documents were read of {sum(file_sizes)}, so their ids are not known"
    found, firsts = np.zeros(read, bool), np.cumsum([0, *file_sizes])
    for path in shards.glob(f"{split}/*.arrow"):
        ids = pa.ipc.open_file(pa.memory_map(str(path))).read_all()["doc_a"].to_numpy().astype(np.int64)
        found[firsts[ids >> 40] + (ids & (1 << 40) - 1)] = True
    return found
