"""`python -m benchmarks.read_speed CORPUS`: the CPU time from a corpus's files to its text, on one core.

Cutting is the part that one process does for a large file, and parsing is shared by the workers.
"""

import argparse
import time
from collections import Counter

from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.readers.documents import text_of
from bertforge.preprocessing.readers.formats import cut_file, parse_section
from bertforge.preprocessing.settings import CorpusSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--format", default="auto")
    arguments = parser.parse_args()
    corpus = find_corpus(CorpusSettings(arguments.corpus, "unused", format=arguments.format, skip_bad=True))
    dropped: Counter[str] = Counter()
    cutting = parsing = 0.0
    unpacked = text = count = 0
    for file in corpus.files:
        start = time.process_time()
        for section in cut_file(file.path, file.options):
            cut, size = time.process_time(), section.size
            documents = parse_section(section, file.options)
            cutting, parsing = cutting + cut - start, parsing + time.process_time() - cut
            unpacked, count = unpacked + size, count + len(documents)
            text += sum(len(text_of(document).encode()) for document in documents)
            dropped += section.dropped
            start = time.process_time()
    seconds = cutting + parsing
    print(f"{corpus.size / 1e6:.1f} MB stored, {unpacked / 1e6:.1f} MB unpacked, {count:,} documents")
    print(f"{text / 1e6:.2f} MB of text: {text / corpus.size:.1%} of the stored bytes")
    print(f"{cutting:.2f} CPU-seconds to cut and {parsing:.2f} to parse")
    print(f"{corpus.size / 1e6 / seconds:.1f} MB/s of the stored bytes, {count / seconds:,.0f} documents/s")
    for reason, number in sorted(dropped.items()):
        print(f"left out: {number:,} {reason}")


if __name__ == "__main__":
    main()
