"""Times whichever `tokenizers` is on the path, for preprocess_speed.py. It imports nothing of ours, which needs 0.x.

The texts are in memory, the ids stay in the library's own objects, and its caches stay warm. It is tried on documents
and on paragraphs, in small and in large batches, and the best counts.
"""

import argparse
import hashlib
import itertools
import json
import time
from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tokenizers

Encode = Callable[[list[str]], list]


def _encoder(path: str, threads: int) -> Encode:
    tokenizer = tokenizers.Tokenizer.from_file(path)
    if not hasattr(tokenizer, "compile"):
        return partial(tokenizer.encode_batch_fast, add_special_tokens=False)
    tokenizers.set_max_threads(threads)
    return partial(tokenizer.compile().encode_batch, add_special_tokens=False)


def _batches(texts: list[str], characters: int) -> list[list[str]]:
    ends = itertools.accumulate(map(len, texts))
    grouped = itertools.groupby(zip(texts, ends, strict=True), key=lambda pair: pair[1] // characters)
    return [[text for text, _ in batch] for _, batch in grouped]


def _rate(encode: Encode, batches: list[list[str]], seconds: float, clock: Callable[[], float]) -> float:
    """Bytes a second."""
    sizes = [sum(len(text.encode()) for text in batch) for batch in batches]
    done, start, turns = 0, clock(), itertools.cycle(zip(batches, sizes, strict=True))
    while (spent := clock() - start) < seconds:
        batch, size = next(turns)
        encode(batch)
        done += size
    return done / spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("documents", help="a JSON list of texts")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, help="for each way of calling it; without, it gives its ids' SHA-256")
    parser.add_argument("--cpu-time", action="store_true")
    arguments = parser.parse_args()
    encode = _encoder(arguments.tokenizer, arguments.threads)
    documents = json.loads(Path(arguments.documents).read_text())
    if arguments.seconds:
        paragraphs = [paragraph for document in documents for paragraph in document.splitlines(keepends=True)]
        ways = [_batches(texts, size) for texts in (documents, paragraphs) for size in (1 << 17, 1 << 21)]
        clock = time.process_time if arguments.cpu_time else time.perf_counter
        print(json.dumps({"rate": max(_rate(encode, batches, arguments.seconds, clock) for batches in ways)}))
        return
    digest = hashlib.sha256()
    for batch in _batches(documents, 1 << 20):
        for encoding in encode(batch):
            digest.update(array("I", encoding.ids))
    print(json.dumps({"version": tokenizers.__version__, "ids": digest.hexdigest()}))


if __name__ == "__main__":
    main()
