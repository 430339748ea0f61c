"""`make save-speed DATA=SHARDS`: how much a save at every step slows `pretrain model=small`, with a core to spare."""

import argparse
import os
import statistics

from benchmarks.commands import run_pretrain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="shards")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    job = [f"data={arguments.data}", "model=small", "recipe=paper", "steps=20", "phase2.steps=0", "device=cpu"]
    job += [f"batch_size={arguments.batch_size}", "validation.every=0"]
    slowdowns = []
    for _ in range(arguments.rounds):  # in turns, as a machine's speed drifts
        plain, saving = (
            run_pretrain(*job, f"checkpoint.every={every}")[-1]["clock_tokens_per_second"] for every in (0, 1)
        )
        slowdowns.append(plain / saving - 1)
        print(
            f"on the clock: {plain:,.0f} tokens/s, and {saving:,.0f} with saves: {slowdowns[-1]:.1%} longer", flush=True
        )
    print(f"median: {statistics.median(slowdowns):.1%} longer")


if __name__ == "__main__":
    main()
