"""`make embed-memory CORPUS=FOLDER`: the peak memory of `embed` on a corpus's paragraphs, repeated to two sizes."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

from benchmarks.commands import TINY, bertforge
from benchmarks.corpora import documents_in_files
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.settings import CorpusSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--init", default=TINY)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100])
    parser.add_argument("settings", nargs="*", help="more keys of embed")
    arguments = parser.parse_intermixed_args()
    files = find_corpus(CorpusSettings([arguments.corpus], "unused")).files
    lines = [f"{paragraph}\n".encode() for document in documents_in_files(files) for paragraph in document]
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory(prefix="bertforge-embed-") as folder:
            with open(f"{folder}/texts.txt", "wb") as file:
                for line in itertools.cycle(lines):
                    if file.tell() + file.write(line) >= megabytes * 1e6:
                        break
            start = time.perf_counter()
            peak = bertforge(
                "embed", f"init={arguments.init}", f"input={file.name}", f"out={folder}/out", *arguments.settings
            )
            seconds, written = time.perf_counter() - start, Path(folder, "out/vectors.parquet").stat().st_size
        print(
            f"{megabytes} MB: peak memory {peak / 1e6:.0f} MB, {seconds:.0f} s, {written / 1e6:.0f} MB written",
            flush=True,
        )


if __name__ == "__main__":
    main()
