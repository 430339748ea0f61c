"""The speed of the real `pretrain` command, as its own metrics give it: loader, DeepSpeed and optimizer included."""

import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.commands import BERTFORGE, metrics
from benchmarks.rows import Rows
from benchmarks.timing import Scale
from bertforge.preprocessing import shards
from bertforge.preprocessing.ragged import offsets_of, to_arrow
from bertforge.preprocessing.tokenizer import SPECIAL_TOKENS, Tokenizer, assemble, wordpiece


def run_pretrain(*arguments: str) -> list[dict[str, Any]]:
    """The training rows of a run in a temporary folder, one for every step."""
    with tempfile.TemporaryDirectory() as out:
        fixed = [
            f"out={out}",
            "nproc=1",
            "log_every=1",
            "checkpoint.every=0",
            "checkpoint.best=false",
            "wandb.mode=disabled",
            "offline=true",
        ]
        subprocess.run([*BERTFORGE, "pretrain", *arguments, *fixed], check=True)
        return metrics(Path(out), "loss")


def _write_random_shards(folder: Path, count: int, seq_len: int, tokenizer: Tokenizer) -> None:
    rows = Rows.random(count, seq_len, len(tokenizer))
    offsets = offsets_of(rows.lengths)
    masked_counts = np.diff(np.searchsorted(rows.masked, offsets))
    columns = [
        to_arrow(rows.ids, rows.lengths),
        to_arrow(np.ones(len(rows.ids), bool), rows.lengths),
        rows.b_starts,
        to_arrow(rows.masked - np.repeat(offsets[:-1], masked_counts), masked_counts),
        to_arrow(rows.masked_ids, masked_counts),
        rows.labels,
        np.arange(count),
        np.arange(count) + rows.labels,
    ]
    (folder / "train").mkdir(parents=True)
    table = pa.record_batch(columns, schema=shards.schema(tokenizer))
    parts = (table.take(np.arange(count)[at : at + shards.BATCH_ROWS]) for at in range(0, count, shards.BATCH_ROWS))
    batches = (dict(zip(part.column_names, part.columns, strict=True)) for part in parts)
    entry = shards.write_shard(folder / "train/0.arrow", table.schema, batches)
    tokenizer.save(folder / "tokenizer")
    settings = {"seq_len": seq_len, "pairs": "nsp", "mask_rate": 0.15, "dupe_factor": 1}
    shards.write_manifest(
        folder,
        settings,
        tokenizer,
        {"unigram_loss": float(np.log(len(tokenizer)))},
        {"train": [entry], "validation": []},
    )


def pretrain(scale: Scale) -> dict[str, Any]:
    """On one GPU, with the share of NVIDIA's batches that each of the job script's 16 GPUs gets."""
    real = scale.device.type == "cuda"
    steps, batches = (6, (4096, 2048)) if real else (2, (4, 2))
    pieces = [*SPECIAL_TOKENS.values(), *map(str, range(scale.config.vocab_size - len(SPECIAL_TOKENS)))]
    with tempfile.TemporaryDirectory() as data:
        for seq_len, batch in zip(scale.lengths, batches, strict=True):
            _write_random_shards(
                Path(data, str(seq_len)), steps * batch, seq_len, Tokenizer(assemble(wordpiece(pieces), True))
            )
        phases = [
            f"steps={steps}",
            f"batch_size={batches[0]}",
            f"phase2.steps={steps}",
            f"phase2.batch_size={batches[1]}",
        ]
        model = "model=large" if real else "model=tiny"
        # The first steps only: the real warm-up is thousands of steps long.
        recipe = ["recipe=nvidia", "optimizer.lr=1e-5", f"device={scale.device.type}", "kernels=triton"]
        rows = run_pretrain(f"data={data}", model, *recipe, *phases)
    return {
        f"pretrain at {seq_len}": {
            # Each phase's first step compiles and allocates.
            "bertforge": {
                key: statistics.median(row[key] for row in own[1:]) for key in ("tokens_per_second", "mfu", "data_wait")
            }
        }
        for seq_len, own in zip(scale.lengths, (rows[:steps], rows[steps:]), strict=True)
    }
