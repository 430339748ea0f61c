"""Proof that the fast path learns: the tuned Triton kernels in 16 bits and FP8, beside PyTorch in fp32.

Each row draws its tokens from one of 32 topics of 4. Without context the best loss is ln 128, and with it ln 4.
"""

import dataclasses
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.rows import Rows
from benchmarks.synthetic_shards import write_shards
from benchmarks.timing import Figures, Scale
from benchmarks.unsaved_run import unsaved_run
from bertforge.preprocessing.tokenizer.encoding import SPECIAL_TOKENS
from bertforge.train.distributed.placement import Placement
from bertforge.train.distributed.ranks import join_ranks
from bertforge.train.run_folder import RunFolder

_TOPICS, _WORDS, _SEQ_LEN = 32, 4, 32
STEPS, BATCH_SIZE = 150, 32
LEARNED = math.log(_TOPICS * _WORDS * _WORDS) / 2  # half of the way from no context to all of it
_MOST_DIFFERENCE = 0.15  # their dropout masks differ
_RECIPE = ["recipe=nvidia", "optimizer.lr=5e-3", "warmup=0.1"]


def _runs(scale: Scale) -> dict[str, list[str]]:
    """The reference comes first, and what has been tried least last."""
    runs = {"PyTorch in fp32": ["kernels=torch", "precision=fp32", "tune=false"]}
    runs |= {f"Triton, zero={stage}": ["kernels=triton", f"zero={stage}"] for stage in (1, 2, 3)}
    return runs | ({"FP8": scale.fp8_arguments} if scale.fp8_arguments else {})


def write_topic_shards(folder: Path) -> None:
    rng, first_word = np.random.default_rng(0), len(SPECIAL_TOKENS)
    vocab_size = first_word + _TOPICS * _WORDS
    rows = Rows.random(STEPS * BATCH_SIZE, _SEQ_LEN, vocab_size)
    topics = np.repeat(rng.integers(_TOPICS, size=len(rows.lengths)), rows.lengths)
    ids = first_word + _WORDS * topics + rng.integers(_WORDS, size=len(topics))
    masked_ids = ids[rows.masked]
    ids[rows.masked] = list(SPECIAL_TOKENS).index("mask")
    write_shards(folder, dataclasses.replace(rows, ids=ids, masked_ids=masked_ids), _SEQ_LEN, vocab_size)


def problem_of(loss: float, reference: float, must_learn: bool = True) -> str | None:
    if must_learn and not loss < LEARNED:
        return f"which is not under {LEARNED:.2f}, so it makes little use of context"
    return None if abs(loss - reference) < _MOST_DIFFERENCE else f"but PyTorch in fp32 reaches {reference:.2f}"


def learning(scale: Scale, figures: Figures) -> None:
    """Two layers at the headline's width, whose kernels are compiled by now. The toy's two steps need only agree."""
    is_toy, runs = scale.device.type == "cpu", {}
    steps, batch_size = (2, 2) if is_toy else (STEPS, BATCH_SIZE)
    with tempfile.TemporaryDirectory() as scratch, join_ranks(Placement(), scale.device.type) as ranks:
        write_topic_shards(Path(scratch, "data"))
        job = [f"data={scratch}/data", *_RECIPE, *scale.model_arguments(), "model.layers=2"]
        if any(scale.config.windows):  # or these short rows would never reach its edge
            job.append("model.window=8")
        for number, (name, own) in enumerate(_runs(scale).items()):
            folder = RunFolder(f"{scratch}/{number}")
            unsaved_run([*job, f"steps={steps}", f"batch_size={batch_size}", *own], folder, ranks)
            losses = [math.nan if row["mlm_loss"] is None else row["mlm_loss"] for row in folder.metrics.read()]
            last = statistics.fmean(losses[-10:])
            if number == 0:
                reference = last
            problem = problem_of(last, reference, must_learn=not is_toy)
            runs[name] = {"first_loss": losses[0], "last_loss": last, "problem": problem, "losses": losses}
            figures.record("runs", runs)
