"""`make filters`: our filters beside datatrove's. Do they drop the same documents, and how long do they take?

Both sides get the same texts: the documents as our readers give them, with books in chapters. For agreement, each
side judges every document as English; "as by default" lets ours pass the documents that it finds to be in other
languages. For speed, ours is the whole command from start to exit, which also detects languages, tokenizes and writes
shards. datatrove reads the same files, filters, runs its four MinHash stages and writes JSON lines.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.commands import BERTFORGE
from benchmarks.corpora import documents_in_files
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.filter_settings import FilterSettings
from bertforge.preprocessing.filters.base import Dropped
from bertforge.preprocessing.filters.chain import chosen_filters
from bertforge.preprocessing.readers.documents import Document, text_of
from bertforge.preprocessing.settings import CorpusSettings

PEER_PACKAGES = ["datatrove==0.10.1", "spacy>=3.8,<3.9", "xxhash<4", "nltk", "orjson", "regex", "tokenizers"]
CORPORA = {
    "web": ["commoncrawl-wet", "web-jsonl/*.gz", "parquet"],
    "Wikipedia": ["enwiki-extracted-2015", "enwiki-extracted-recent"],
    "books": ["gutenberg-en"],
}
CHAINS = {"gopher": ["gopher"], "c4": ["c4"], "fineweb": ["fineweb"], "chain": ["gopher", "c4", "fineweb"]}
CORES = len(os.sched_getaffinity(0))


def peer_command(environment: Path) -> list[str]:
    """Installs datatrove there the first time."""
    python = str(environment / "bin/python")
    if not (environment / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
        (environment / ".ready").touch()
    return [python, "-P", str(Path(__file__).with_name("datatrove_peer.py"))]


def run(command: list[str]) -> tuple[float, float]:
    """Seconds by the clock, and by the processor with the command's children."""
    start, before = time.perf_counter(), os.times()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])


def read_documents(inputs: list[Path]) -> list[Document]:
    """In a random order."""
    files = find_corpus(CorpusSettings(list(map(str, inputs)), "unused")).files
    documents = list(documents_in_files(files))
    random.Random(0).shuffle(documents)
    return documents


def first_megabytes(documents: list[Document], megabytes: float) -> list[Document]:
    sizes = np.cumsum([len(text_of(document).encode()) for document in documents])
    return documents[: np.searchsorted(sizes, megabytes * 1e6) + 1]


def our_verdicts(documents: list[Document], names: list[str], language: str) -> list[str | None]:
    """The text that is left of each."""
    kept = dict(enumerate(documents))
    for one in chosen_filters(FilterSettings(filters=names)):
        verdicts = zip(kept, one(list(kept.values()), language, Counter()), strict=True)
        kept = {index: verdict for index, verdict in verdicts if not isinstance(verdict, Dropped)}
    return [text_of(kept[index]) if index in kept else None for index in range(len(documents))]


def peer_verdicts(peer: list[str], documents: list[Document], folder: Path) -> dict[str, list[str | None]]:
    def judge(part: int) -> dict[str, list[str | None]]:
        given, answer = folder / f"texts-{part}.json", folder / f"verdicts-{part}.json"
        some = documents[part * len(documents) // CORES : (part + 1) * len(documents) // CORES]
        given.write_text(json.dumps(list(map(text_of, some))))
        run([*peer, "verdicts", str(given), str(answer)])
        return json.loads(answer.read_text())

    with ThreadPoolExecutor(CORES) as pool:
        parts = list(pool.map(judge, range(CORES)))
    return {name: [text for part in parts for text in part[name]] for name in CHAINS}


def agreement(ours: list[str | None], theirs: list[str | None]) -> str:
    """The cells of a row. Texts are compared without their white space, since datatrove drops blank lines."""
    pairs = list(zip(ours, theirs, strict=True))
    same_verdict = np.mean([(one is None) == (other is None) for one, other in pairs])
    same_text = np.mean([(one or "").split() == (other or "").split() for one, other in pairs])
    return f"{ours.count(None):,} | {theirs.count(None):,} | {same_verdict:.1%} | {same_text:.1%}"


def compare_verdicts(peer: list[str], corpora: dict[str, list[Document]], megabytes: float, folder: Path) -> None:
    print("| corpus | documents | filter | we drop | datatrove drops | same verdict | same text too |")
    print("|---" * 7 + "|")
    for corpus, whole in corpora.items():
        documents = first_megabytes(whole, megabytes)
        theirs, start = peer_verdicts(peer, documents, folder), f"| {corpus} | {len(documents):,} of {len(whole):,}"
        for name, names in CHAINS.items():
            print(f"{start} | {name} | {agreement(our_verdicts(documents, names, 'en'), theirs[name])} |")
        by_default = agreement(our_verdicts(documents, CHAINS["chain"], "auto"), theirs["chain"])
        print(f"{start} | chain, as by default | {by_default} |", flush=True)


def compare_speed(peer: list[str], documents: list[Document], tokenizer: str, folder: Path) -> None:
    """One file for each core, of equal sizes, as datatrove divides its work by files."""
    (corpus := folder / "corpus").mkdir()
    texts = sorted(map(text_of, documents), key=len)
    for part in range(CORES):
        lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts[part::CORES])
        (corpus / f"{part}.jsonl").write_text("".join(lines), "utf-8")
    megabytes = sum(len(text.encode()) for text in texts) / 1e6

    command = [*BERTFORGE, "preprocess", f"input={corpus}", f"tokenizer={tokenizer}", f"out={folder / 'shards'}"]
    ours = run([*command, "filters=[gopher,c4,fineweb]", "dedup=near", "dupe_factor=1", f"workers={CORES}"])
    theirs = run([*peer, "pipeline", str(corpus), str(folder / "peer"), str(CORES)])
    counts = json.loads((folder / "shards/manifest.json").read_text())["corpus"]
    kept = counts["documents"] - counts["duplicate_documents"] - counts.get("near_duplicate_documents", 0)
    peer_kept = sum(path.read_bytes().count(b"\n") for path in (folder / "peer/kept").iterdir())

    print(f"\n{megabytes:.1f} MB in {len(texts):,} documents, on {CORES} cores")
    for name, (seconds, cpu), count in (("Bertforge", ours, kept), ("datatrove", theirs, peer_kept)):
        print(f"{name}: {seconds:.1f} s, {megabytes / seconds:.2f} MB/s, {cpu:.1f} CPU-seconds; keeps {count:,}")
    print(f"{theirs[0] / ours[0]:.1f} times as fast by the clock, {theirs[1] / ours[1]:.1f} by the processor's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--peer", type=Path, default=Path(".venv/datatrove"), help="its environment, made if need be")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--agreement-mb", type=float, default=3, help="of each corpus, at random; 0 skips this part")
    parser.add_argument("--speed-mb", type=float, default=16, help="of all the corpora, at random; 0 skips this part")
    arguments = parser.parse_args()
    peer, root = peer_command(arguments.peer), arguments.data / "corpora"
    corpora = {name: read_documents([root / one for one in inputs]) for name, inputs in CORPORA.items()}
    with tempfile.TemporaryDirectory(prefix="bertforge-filters-") as folder:
        if arguments.agreement_mb:
            compare_verdicts(peer, corpora, arguments.agreement_mb, Path(folder))
        if arguments.speed_mb:
            mixed = [document for documents in corpora.values() for document in documents]
            random.Random(0).shuffle(mixed)
            compare_speed(peer, first_megabytes(mixed, arguments.speed_mb), arguments.tokenizer, Path(folder))


if __name__ == "__main__":
    main()
