"""`make class-memory`: the peak memory of `finetune task=classify` as the classes grow in number."""

import argparse
import csv
import random
import tempfile
from pathlib import Path

from benchmarks.commands import TINY, bertforge

_WORDS = ("river", "stone", "market", "winter", "engine", "garden", "letter", "bridge", "doctor", "window", "music")
_ROWS_A_CLASS = 3


def _write_table(path: Path, classes: int) -> None:
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("text", "label"))
        writer.writerows(
            (" ".join(rng.choices(_WORDS, k=12)), f"c{at % classes}") for at in range(_ROWS_A_CLASS * classes)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--init", default=TINY)
    parser.add_argument("--classes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("settings", nargs="*", help="more keys of finetune")
    arguments = parser.parse_intermixed_args()
    for classes in arguments.classes:
        with tempfile.TemporaryDirectory(prefix="bertforge-classes-") as folder:
            _write_table(data := Path(folder, "data.csv"), classes)
            job = [f"init={arguments.init}", f"data={data}", f"out={folder}/out", "epochs=1", "wandb.mode=disabled"]
            peak = bertforge("finetune", "task=classify", *job, *arguments.settings)
        print(f"{classes:,} classes: peak memory {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
