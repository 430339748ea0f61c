"""`make near-duplicates`: what `dedup=near` finds and what it drops, and its time and memory, through the real command.

`accuracy` plants near-copies among real documents. `scale` needs more text than there is, so it makes each document of
real sentences drawn at random. A tenth of those are repeated later with a sentence added, a fiftieth are one page with
a different last word, and some have a copy planted at similarity 0.85.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.commands import BERTFORGE
from benchmarks.corpora import documents_in_files, peak_memory
from benchmarks.planted_copies import closest_earlier, documents_in, near_copy, words_in, write_texts
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.dedup_settings import NearSettings
from bertforge.preprocessing.readers.documents import text_of
from bertforge.preprocessing.settings import CorpusSettings

ENGLISH = ("enwiki-extracted-2015", "enwiki-extracted-recent", "gutenberg-en", "web-jsonl", "wikitext-2")
SIMILARITIES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95)
LEAST_RECALL, MOST_DROPPED = 0.95, 0.001
_FILE_BYTES = 20_000_000
_DISTINCT, _PLANTED, _LENGTHENED, _SAME_PAGE = range(4)


def read_texts(folders: list[Path]) -> list[str]:
    files = find_corpus(CorpusSettings(input=list(map(str, folders)), out="unused")).files
    return list(dict.fromkeys(text_of(document) for document in documents_in_files(files)))


def preprocess(corpus: Path, out: Path, keys: list[str]) -> tuple[float, int, int]:
    """(seconds, the peak memory of a worker, and of the job's own process)"""
    command = [*BERTFORGE, "preprocess", f"input={corpus}", f"out={out}", "dedup=near", "dupe_factor=1", "pairs=none"]
    start, worker_bytes, job_bytes = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen([*command, *keys], stderr=log) as job:
        while job.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                job_bytes = peak_memory(job.pid)
                for child in psutil.Process(job.pid).children(recursive=True):
                    worker_bytes = max(worker_bytes, peak_memory(child.pid))
            time.sleep(0.1)
        log.seek(0)
        if job.returncode:
            sys.exit(log.read()[-3000:])
    return time.perf_counter() - start, worker_bytes, job_bytes


def accuracy(texts: list[str], copies: int, keys: list[str], folder: Path) -> bool:
    rng = random.Random(0)
    words, unused = words_in(rng.sample(texts, 100)), rng.sample(range(len(texts)), len(texts))
    planted: list[tuple[float, int, str]] = []
    for number, similarity in enumerate(SIMILARITIES):
        while unused and len(planted) < (number + 1) * copies:
            if copy := near_copy(texts[original := unused.pop()], similarity, words, rng):
                planted.append((similarity, original, copy))
    (folder / "text").mkdir()
    write_texts(folder / "text/0.jsonl", texts)
    write_texts(folder / "text/1.jsonl", (copy for _, _, copy in planted))
    preprocess(folder / "text", folder / "shards", ["validation_share=0.05", *keys])
    train, held_out = (
        documents_in(folder / "shards", one, [len(texts), len(planted)]) for one in ("train", "validation")
    )
    dropped = ~train & ~held_out

    similarities, originals = (np.array([one[column] for one in planted]) for column in (0, 1))
    own = slice(len(texts), None)
    straddles = (train[own] & held_out[originals]) | (held_out[own] & train[originals])
    print(f"{len(texts):,} real documents and {len(planted):,} copies; {held_out.sum():,} held out")
    for similarity in SIMILARITIES:
        chosen = similarities == similarity
        print(
            f"similarity {similarity:.2f}: {dropped[own][chosen].mean():.1%} of {chosen.sum():,} copies dropped, "
            f"{straddles[chosen].sum()} pairs on both sides of the split"
        )

    closest = closest_earlier(texts, np.flatnonzero(dropped[: len(texts)]).tolist())
    threshold, values = NearSettings().threshold, np.array([value for value, _ in closest.values()])
    print(f"{len(closest)} real documents dropped ({len(closest) / len(texts):.3%}). With no earlier one as similar as")
    for limit in (threshold, 0.7, 0.5):
        print(f"  {limit}: {np.sum(values < limit)} ({np.sum(values < limit) / len(texts):.3%})")
    for index in sorted(closest, key=closest.__getitem__)[:5]:
        value, earlier = closest[index]
        print(f"dropped at {value:.2f}: {texts[index][:150]!r}\n        beside: {texts[earlier][:150]!r}")
    recall = dropped[own][similarities == 0.85].mean()
    return bool(recall >= LEAST_RECALL and np.sum(values < threshold) / len(texts) < MOST_DROPPED)


def write_large_corpus(texts: list[str], size: float, folder: Path) -> list[np.ndarray]:
    """Returns each file's kinds of document. A copy is in the file after its original's."""
    rng = random.Random(0)
    cut = (sentence for text in texts for sentence in re.split(r"(?<=[.!?])\s+", text))
    sentences = list(dict.fromkeys(sentence for sentence in cut if 8 <= sentence.count(" ") <= 50))
    words, page = words_in(rng.sample(texts, 100)), " ".join(rng.sample(sentences, 20))
    folder.mkdir()
    kinds: list[np.ndarray] = []
    earlier: list[str] = []
    while size > 0:
        copies = (near_copy(text, 0.85, words, rng) for text in earlier[:50])
        documents = [(_PLANTED, copy) for copy in copies if copy]
        documents += [(_LENGTHENED, f"{text} {rng.choice(sentences)}") for text in earlier[50::10]]
        documents += [(_DISTINCT, f"{page} {rng.choice(words)}")] * (not kinds)
        documents += [(_SAME_PAGE, f"{page} {rng.choice(words)}") for _ in earlier[::50]]
        earlier, filled = [], sum(len(text) for _, text in documents)
        while filled < min(size, _FILE_BYTES):
            earlier.append(" ".join(rng.choices(sentences, k=8 + int(rng.expovariate(1 / 16)))))
            filled += len(earlier[-1])
        documents += [(_DISTINCT, text) for text in earlier]
        write_texts(folder / f"{len(kinds):05}.jsonl", (text for _, text in documents))
        kinds.append(np.array([kind for kind, _ in documents]))
        size -= filled
    return kinds


def scale(texts: list[str], gigabytes: float, keys: list[str], folder: Path) -> bool:
    files = write_large_corpus(texts, gigabytes * 1e9, folder / "text")
    seconds, worker_bytes, job_bytes = preprocess(folder / "text", folder / "shards", keys)
    kinds, sizes = np.concatenate(files), list(map(len, files))
    dropped = ~documents_in(folder / "shards", "train", sizes) & ~documents_in(folder / "shards", "validation", sizes)
    planted, distinct = dropped[kinds == _PLANTED], dropped[kinds == _DISTINCT]
    print(
        f"{gigabytes:g} GB, {len(kinds):,} documents: {seconds:.0f} s, {seconds / gigabytes:.0f} s a GB; peak memory "
        f"{worker_bytes / 1e9:.2f} GB a worker, {job_bytes / 1e9:.2f} GB the job; dropped {planted.mean():.1%} of "
        f"{len(planted):,} copies at 0.85, {dropped[kinds > _PLANTED].mean():.1%} of the other copies, and "
        f"{distinct.sum()} of {len(distinct):,} distinct documents",
        flush=True,
    )
    return planted.mean() >= LEAST_RECALL and distinct.mean() < MOST_DROPPED and worker_bytes < 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accuracy", "scale"])
    parser.add_argument("keys", nargs="*", help="more keys for `bertforge preprocess`")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--corpora", nargs="+", default=ENGLISH, help="folders of DATA/corpora")
    parser.add_argument("--copies", type=int, default=300, help="at each similarity")
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.3, 1, 3])
    arguments = parser.parse_intermixed_args()
    texts = read_texts([arguments.data / "corpora" / name for name in arguments.corpora])
    keys, met = ["tokenizer=google-bert/bert-base-uncased", *arguments.keys], []
    for gigabytes in arguments.gigabytes if arguments.measure == "scale" else [None]:
        with tempfile.TemporaryDirectory(prefix="bertforge-near-") as name:
            if gigabytes:
                met.append(scale(texts, gigabytes, keys, Path(name)))
            else:
                met.append(accuracy(texts, arguments.copies, keys, Path(name)))
    if not all(met):
        sys.exit("missed a target: 95% of the copies at 0.85, under 0.1% of distinct documents, or 1 GB a worker")


if __name__ == "__main__":
    main()
