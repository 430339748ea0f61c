"""datatrove's side of `benchmarks.filters`. It runs in an environment of its own, which has no Bertforge.

`verdicts IN OUT` judges each text of a JSON list. `pipeline IN OUT WORKERS` filters a folder and drops near-duplicates.
"""

import json
import sys
from pathlib import Path
from typing import Any

from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig


def named_filters() -> dict[str, list[Any]]:
    return {
        "gopher": [filters.GopherQualityFilter(), filters.GopherRepetitionFilter()],
        "c4": [filters.C4QualityFilter()],
        "fineweb": [filters.FineWebQualityFilter()],
    }


def _left_by(steps: list[Any], text: str) -> str | None:
    document = Document(text, "")
    return document.text if all(step.filter(document) is True for step in steps) else None


def verdicts(texts: list[str]) -> dict[str, list[str | None]]:
    """The text that each filter leaves, and that all three do. Only C4 changes a text."""
    steps = named_filters()
    left = {name: [_left_by(some, text) for text in texts] for name, some in steps.items()}
    after_c4 = (gopher and c4 for gopher, c4 in zip(left["gopher"], left["c4"], strict=True))
    return left | {"chain": [text and _left_by(steps["fineweb"], text) for text in after_c4]}


def pipeline(corpus: str, out: str, workers: int) -> None:
    """FineWeb's MinHash, with datatrove's quicker hash. Nothing is compressed, and each stage forks its workers."""
    config = minhash.MinhashConfig(hash_config=HashConfig(precision=64, hash_fc="xxhash"))
    filtered, signatures, pairs, removed, kept = (f"{out}/{name}" for name in ("1", "2", "3", "4", "kept"))
    rules = [step for some in named_filters().values() for step in some]
    sign = minhash.MinhashDedupSignature(signatures, config)
    stages = [
        (workers, [JsonlReader(corpus), *rules, JsonlWriter(filtered, compression=None), sign]),
        (config.num_buckets, [minhash.MinhashDedupBuckets(signatures, pairs, config=config)]),
        (1, [minhash.MinhashDedupCluster(pairs, removed, config)]),
        (workers, [JsonlReader(filtered), minhash.MinhashDedupFilter(removed), JsonlWriter(kept, compression=None)]),
    ]
    for number, (tasks, steps) in enumerate(stages):
        logs = f"{out}/logs-{number}"
        LocalPipelineExecutor(steps, tasks, min(tasks, workers), logging_dir=logs, start_method="fork").run()


if __name__ == "__main__":
    if sys.argv[1] == "verdicts":
        Path(sys.argv[3]).write_text(json.dumps(verdicts(json.loads(Path(sys.argv[2]).read_text()))))
    else:
        pipeline(sys.argv[2], sys.argv[3], int(sys.argv[4]))
