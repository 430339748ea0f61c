"""`make cpu-speed DATA=SHARDS`: the loader's rate, and `pretrain` beside `transformers` on this machine's CPU.

The peer takes the same steps on the same rows with the same threads and allocator settings: SDPA, dropout, clipping
and fused AdamW. Its batches are padded before the clock starts; ours are loaded as they are in any run.
"""

import argparse
import statistics
import time

import numpy as np
import pyarrow as pa
import torch

from benchmarks.commands import run_pretrain
from benchmarks.plans import plan_of
from benchmarks.rows import Rows, peer_model
from bertforge.preprocessing.ragged import offsets_of
from bertforge.train.data.loader import collate
from bertforge.train.data.order import split_batch
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.hardware import keep_freed_memory
from bertforge.train.plan import Plan

CPU = torch.device("cpu")
_RUNS = {"tiny": (24, 4), "base": (4, 1)}  # steps, and how many of them are warm-up
_MICRO_BATCH_TOKENS = 32768


def loader(data: str, steps: int) -> None:
    """One rank's work at the Large recipe's batch sizes. The time is CPU time, so it counts as one core."""
    pa.set_cpu_count(1)
    for phase in plan_of(f"data={data}", "model=large").phases:
        for size in (1, 16, 64, 256):
            tokens, spread, seconds = 0, 0.0, 0.0
            for step in range(steps):
                start = time.process_time()
                place, ranks = step * phase.batch_size, Ranks(0, size, 1, CPU)
                batch = phase.objective.read_batch(place, phase.batch_size, 0, ranks, _MICRO_BATCH_TOKENS)
                tokens += sum(len(collate(rows, CPU).batch.ids) for rows in batch.micro_batches)
                seconds += time.process_time() - start
                cuts = split_batch(batch.row_lengths, size, _MICRO_BATCH_TOKENS)
                by_rank = np.diff(offsets_of(batch.row_lengths)[cuts]).sum(1)
                spread = max(spread, by_rank.max() / by_rank.min() - 1)
            print(
                f"loader, length {phase.objective.seq_len}, batch {phase.batch_size}, one of {size} ranks: "
                f"{tokens / seconds / 1e6:.1f}M tokens/s; ranks' tokens differ by at most {spread:.2%}"
            )


def _peer_rates(plan: Plan) -> list[float]:
    model, phase = peer_model(plan.config), plan.phases[0]
    optimizer, rates = torch.optim.AdamW(model.parameters(), phase.schedule.lr, eps=1e-6, fused=True), []
    for step in range(phase.steps):
        batch = phase.objective.read_batch(step * phase.batch_size, phase.batch_size, 0, Ranks(0, 1, 1, CPU), 1 << 30)
        rows = Rows.from_arrow(batch.micro_batches[0])
        inputs = rows.padded(CPU)
        start = time.perf_counter()
        model(**inputs).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rates.append(len(rows.ids) / (time.perf_counter() - start))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="shards; with two lengths, the loader is timed on both")
    parser.add_argument("--only", choices=["loader", *_RUNS], action="append")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.only or ["loader", *_RUNS]:
        if name == "loader":
            loader(arguments.data, steps=10)
            continue
        steps, warm_up = _RUNS[name]
        job = [f"data={arguments.data}", f"model={name}", "recipe=paper", f"steps={steps}", "phase2.steps=0"]
        job += [f"batch_size={arguments.batch_size}", "device=cpu"]
        rounds = []
        for _ in range(arguments.rounds):  # in turns, as a machine's speed drifts
            ours = statistics.median(row["tokens_per_second"] for row in run_pretrain(*job)[warm_up:])
            peer = statistics.median(_peer_rates(plan_of(*job))[warm_up:])
            rounds.append((ours / peer, ours, peer))
        ratio, ours, peer = statistics.median_low(rounds)
        ratios = ", ".join(f"{one[0]:.2f}" for one in rounds)
        rates = f"{ours:,.0f} tokens/s, transformers {peer:,.0f}"
        print(f"model={name}: {rates}: {ratio:.2f} times, the median of {ratios}", flush=True)


if __name__ == "__main__":
    main()
