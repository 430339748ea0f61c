"""`make preprocess-speed CORPUS=FOLDER`: the whole of `preprocess` beside `tokenizers` alone, and its memory.

The corpus is repeated to reach a size, and a MB is one of its documents' text, for all. Ours is timed from the
command's start to its exit, and the peers at their best on the same cores: see tokenizer_peer.py. We tokenize a word
once in each block of 16 MB and keep nothing for the next, so copies flatter us only if the corpus is smaller than that.
"""

import argparse
import gzip
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.commands import BERTFORGE
from benchmarks.corpora import documents_in_files, peak_memory
from bertforge.files.archives import Unpacked
from bertforge.files.hub import ModelSource
from bertforge.files.processes import usable_cores
from bertforge.preprocessing.corpus.sources import CorpusFile, find_corpus
from bertforge.preprocessing.readers.documents import text_of
from bertforge.preprocessing.settings import CorpusSettings
from bertforge.preprocessing.stages.tokenize import BLOCK_BYTES
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.loading import load_tokenizer

FORMS = {"jsonl": "JSON lines, a file a copy", "gzip": "JSON lines in one gzip file", "files": "copies of its files"}


@dataclass
class Usage:
    seconds: float = 0
    worker_bytes: int = 0
    job_bytes: int = 0
    disk_bytes: int = 0
    temporary_files: int = 0

    def note(self, job: psutil.Process, out: Path) -> None:
        with suppress(psutil.Error, OSError, IndexError):
            self.job_bytes = max(self.job_bytes, peak_memory(job.pid))
            self.worker_bytes = max([self.worker_bytes, *(peak_memory(child.pid) for child in job.children())])
            files = [path for path in out.rglob("*") if path.is_file()]
            self.disk_bytes = max(self.disk_bytes, sum(path.stat().st_size for path in files))
            self.temporary_files = max(self.temporary_files, sum(".bertforge-" in str(path) for path in files))


def run_job(command: list[str], out: Path) -> Usage:
    usage, start = Usage(), time.perf_counter()
    with psutil.Popen([*command, f"out={out}"], stderr=subprocess.PIPE, text=True) as job:
        while job.poll() is None:
            usage.note(job, out)
            with suppress(psutil.TimeoutExpired):
                job.wait(0.5)
        usage.seconds = time.perf_counter() - start
        if not (out / "manifest.json").exists():
            sys.exit(job.stderr.read())
    return usage


@dataclass
class Peer:
    """`folder` holds tokenizer.json and the texts. `site` has the library, unless it is the installed one."""

    folder: Path
    site: str
    seconds: float

    def _run(self, processes: int, threads: int, *options: str) -> list[dict]:
        files = Path(__file__).with_name("tokenizer_peer.py"), self.folder / "tokenizer.json", self.folder / "texts"
        command = [sys.executable, "-P", *map(str, files), f"--threads={threads}", *options]
        variables = {"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": str(threads > 1).lower()}
        variables = {**os.environ, **variables, "PYTHONPATH": self.site}
        running = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) for _ in range(processes)]
        return [json.loads(one.communicate()[0] or sys.exit("the peer failed")) for one in running]

    def checked_name(self, ids: np.ndarray) -> str:
        (found,) = self._run(1, usable_cores())
        if found["ids"] != hashlib.sha256(ids.astype(np.uint32).data).hexdigest():
            sys.exit(f"the ids of tokenizers {found['version']} are not ours")
        return f"tokenizers {found['version']}"

    def rate(self) -> float:
        """MB/s on all cores: with a thread for each or a process for each, whichever is quicker."""
        ways = {(1, usable_cores()), (usable_cores(), 1)}
        return max(sum(one["rate"] for one in self._run(*way, f"--seconds={self.seconds}")) for way in ways) / 1e6

    def cpu_rate(self) -> float:
        return self._run(1, 1, f"--seconds={self.seconds}", "--cpu-time")[0]["rate"] / 1e6


def own_cpu_rate(texts: list[str], tokenizer: Tokenizer) -> float:
    """MB/s in the first block, on one thread. The tokenizer's tables are built already."""
    sizes = np.cumsum([len(text.encode()) for text in texts])
    count, start = min(int(np.searchsorted(sizes, BLOCK_BYTES)) + 1, len(texts)), time.process_time()
    tokenizer.encode(texts[:count])
    return sizes[count - 1] / 1e6 / (time.process_time() - start)


def write_copies(files: list[CorpusFile], texts: list[str], copies: int, form: str, folder: Path) -> None:
    folder.mkdir()
    contents = []
    if form == "files":
        for file in files:
            with Unpacked(file.path) as stream:
                contents.append(stream.read())
    else:
        contents.append("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode())
    if form == "gzip":
        with (folder / "corpus.gz").open("wb") as packed:
            packed.writelines([gzip.compress(contents[0], 6)] * copies)
    else:
        for number, content in enumerate(contents * copies):
            (folder / f"{number:06}").write_bytes(content)


def time_jobs(programs: dict[str, list[str]], keys: list[str], megabytes: float, peers: dict[str, float]) -> None:
    checksums = []
    for name, program in programs.items():
        with tempfile.TemporaryDirectory(prefix="bertforge-speed-") as folder:
            used = run_job([*program, "preprocess", *keys], out := Path(folder) / "shards")
            manifest = json.loads((out / "manifest.json").read_text())
        shards = manifest["train"]["shards"] + manifest["validation"]["shards"]
        checksums.append([shard["sha256"] for shard in shards])
        rate = megabytes / used.seconds
        print(
            f"  {name}: {used.seconds:.1f} s, {rate:.2f} MB/s, "
            + ", ".join(f"{rate / own:.2f} times {peer}" for peer, own in peers.items())
            + f"; peak memory {used.worker_bytes / 1e9:.2f} GB a worker, {used.job_bytes / 1e9:.2f} GB the job; "
            f"{sum(shard['bytes'] for shard in shards) / 1e9:.2f} GB of shards, {used.disk_bytes / 1e9:.2f} GB of disk "
            f"at the most, {used.temporary_files} temporary files",
            flush=True,
        )
    if len(checksums) > 1:
        print(f"  their shards {'are the same' if checksums[0] == checksums[1] else 'DIFFER'}")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--other-tokenizers", metavar="FOLDER", help="has a second version, from pip's --target")
    parser.add_argument("--other-command", metavar="PATH", help="another checkout's `bertforge`, to time as well")
    parser.add_argument("--copies", type=int, nargs="+", default=[10])
    parser.add_argument("--forms", nargs="+", choices=list(FORMS), default=["jsonl"], help=str(FORMS))
    parser.add_argument("--dupe-factor", type=int, default=1)
    parser.add_argument("--peer-seconds", type=float, default=3, help="for each way of calling a peer")
    parser.add_argument("--encoding-only", action="store_true", help="time only the tokenizing, by one core's time")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # as in a worker
    files = find_corpus(CorpusSettings([arguments.corpus], "unused")).files
    texts = [text_of(document) for document in documents_in_files(files)]
    size = sum(len(text.encode()) for text in texts)
    print(f"{size / 1e6:.1f} MB of text in {len(texts):,} documents; {arguments.tokenizer}; {usable_cores()} cores")
    tokenizer = load_tokenizer(ModelSource(arguments.tokenizer, "tokenizer"))
    ids, rates = tokenizer.encode(texts)[0], {}
    with tempfile.TemporaryDirectory(prefix="bertforge-speed-") as name:
        tokenizer.save(folder := Path(name))
        (folder / "texts").write_text(json.dumps(texts))
        for site in dict.fromkeys(["", arguments.other_tokenizers or ""]):
            peer = Peer(folder, site, arguments.peer_seconds)
            label = peer.checked_name(ids)
            rates[label] = peer.cpu_rate() if arguments.encoding_only else peer.rate()
            print(f"{label}: {rates[label]:.2f} MB/s, with the same ids", flush=True)
    if arguments.encoding_only:
        print(f"ours: {own_cpu_rate(texts, tokenizer):.2f} MB/s")
        return

    programs = {"ours": BERTFORGE} | ({"the other": [arguments.other_command]} if arguments.other_command else {})
    keys = [f"tokenizer={arguments.tokenizer}", f"dupe_factor={arguments.dupe_factor}", "dedup=false"]
    for copies in arguments.copies:
        for form in arguments.forms:
            doubt = "; copies share a block, which favours us" if copies > 1 and size < BLOCK_BYTES else ""
            print(f"{size * copies / 1e6:,.0f} MB as {FORMS[form]}, dupe_factor={arguments.dupe_factor}{doubt}")
            with tempfile.TemporaryDirectory(prefix="bertforge-speed-") as name:
                write_copies(files, texts, copies, form, corpus := Path(name) / "corpus")
                time_jobs(programs, [f"input={corpus}", *keys], size * copies / 1e6, rates)


if __name__ == "__main__":
    main()
