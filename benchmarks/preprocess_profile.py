"""Where `preprocess` spends the processor's time, in ms for each MB of the corpus's files.

The three stages run in this process, as one worker would run them. What a worker loads only once is loaded before.
"""

import argparse
import os
import resource
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import FrameType

import numpy as np

from bertforge.files.hub import ModelSource
from bertforge.files.processes import WORKER_VARIABLES, collect_garbage_less_often
from bertforge.preprocessing.corpus import splits
from bertforge.preprocessing.corpus.sources import Corpus, find_corpus
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.stages import scatter
from bertforge.preprocessing.stages.gather import Bucket, gather
from bertforge.preprocessing.stages.tokenize import tokenize
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

# Time goes to the innermost of these functions that is running.
STEPS = {
    "reading": ["ReadCounts.read"],
    "detecting the language": ["detect_language"],
    "splitting sentences": ["_blocks"],
    "tokenizing": ["Tokenizer.encode_corpus", "WholeTextTokenizer.encode_sentences"],
    "marking words": ["_by_sentence", "_by_document"],
    "marking Chinese words": ["word_continuations"],
    "hashes, counts, sampled lines, token files": ["tokenize"],
    "scatter": ["scatter", "run_stages"],
    "gather: reading, pairs, rows": ["gather", "_rows"],
    "gather: masks": ["masked_columns"],
    "gather: checksums, shard files": ["write_shard"],
}
_STEP_OF = {function: step for step, functions in STEPS.items() for function in functions}
_SAMPLED = 0.05  # of the documents, for repeated lines: as in a corpus of 300 MB


def run_stages(corpus: Corpus, settings: PreprocessSettings, tokenizer: Tokenizer) -> None:
    with tempfile.TemporaryDirectory(prefix="bertforge-profile-") as name:
        scratch = Path(name)
        blocks = tokenize(WorkItem(corpus.files, scratch), tokenizer, _SAMPLED).blocks
        table = splits.assign_documents(blocks, corpus, settings)
        repeats, passes = splits.source_repeats(table, corpus), scatter.plan_passes(table, settings, tokenizer.template)
        items = scatter.plan_ranges(blocks, table, repeats, 1, scratch)
        scattered = [scatter.scatter(item, passes, repeats, settings, scratch) for _, item in items]
        files, offsets = [path for path, _ in scattered], np.stack([own for _, own in scattered])
        for one in passes:
            for number in range(one.buckets):
                extents = offsets[:, one.first_bucket + number :][:, :2]
                gather(Bucket(one, number, extents, scratch / "shard"), files, settings, tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--rounds", type=int, default=3, help="each step's best counts")
    arguments = parser.parse_args()
    os.environ.update(WORKER_VARIABLES)
    collect_garbage_less_often()
    tokenizer = load_tokenizer(ModelSource(arguments.tokenizer, "tokenizer"))
    pairs = "none" if isinstance(tokenizer, WholeTextTokenizer) else "nsp"
    settings = PreprocessSettings([arguments.corpus], "unused", tokenizer="unused", dupe_factor=1, pairs=pairs)
    run_stages(corpus := find_corpus(settings), settings, tokenizer)
    rounds: list[Counter[str]] = []
    last = time.process_time_ns()

    def note(_: int, frame: FrameType | None) -> None:
        """A signal waits for a library's call to return, so a sample counts for all the time since the last one."""
        nonlocal last
        while frame and frame.f_code.co_qualname not in _STEP_OF:
            frame = frame.f_back
        before, last = last, time.process_time_ns()
        if frame:
            rounds[-1][_STEP_OF[frame.f_code.co_qualname]] += last - before

    signal.signal(signal.SIGPROF, note)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    for _ in range(arguments.rounds):
        rounds.append(Counter())
        run_stages(corpus, settings, tokenizer)
    signal.setitimer(signal.ITIMER_PROF, 0)
    costs = {step: min(own[step] for own in rounds) / corpus.text_size() for step in STEPS}
    for step, cost in {**costs, "in all": sum(costs.values())}.items():
        print(f"{cost:7.1f}  {step}")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    main()
