"""`make width`: `recipe=fast` at 12 layers of width 384 against BERT-Tiny, on the same rows.

It fails unless the wide model ends 0.2 lower, with no spike on the way.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.commands import metrics
from benchmarks.study import Study, markdown, parser_for
from bertforge.train.monitor.charts import Line, line_chart
from bertforge.train.monitor.page import COLOURS

_SIZES = {"tiny": [], "wide": ["model.layers=12", "model.hidden=384", "model.heads=6", "model.intermediate=1536"]}
_LEAD, _SPIKE = 0.2, 0.5


def _losses(run: Path) -> np.ndarray:
    return np.array([row["mlm_loss"] for row in metrics(run, "mlm_loss")], float)


def largest_rise(losses: np.ndarray, of_tiny: np.ndarray) -> float:
    """Of the gap between the two, above its lowest so far. Hard batches are hard for both, and so are no spike."""
    gap = losses - of_tiny
    return float((gap - np.minimum.accumulate(gap)).max())


def main() -> None:
    study = Study("width", options := parser_for(__doc__, steps=500, batch_size=16).parse_args())
    job = [f"data={study.shards('none')}", "model=tiny", "recipe=fast", f"steps={options.steps}"]
    job += [f"batch_size={options.batch_size}", "log_every=1", "validation.every=0", "checkpoint.every=50"]
    runs = {name: study.pretrain(name, *job, *sizes, "checkpoint.keep=1") for name, sizes in _SIZES.items()}
    final = {name: metrics(run, "val_mlm_loss")[-1]["val_mlm_loss"] for name, run in runs.items()}
    rise = largest_rise(_losses(runs["wide"]), _losses(runs["tiny"]))
    table = markdown(["model", "validation loss"], [[name, f"{loss:.3f}"] for name, loss in final.items()])
    lines = [
        Line(name, list(enumerate(_losses(run), 1)), colour, "-")
        for (name, run), colour in zip(runs.items(), COLOURS, strict=False)
    ]
    plot = line_chart("Training masked-LM loss", lines, "step", legend=True)
    study.publish([*table, "", f"largest rise of the wide model's loss against Tiny's: {rise:.2f}"], plot)
    if not (final["wide"] <= final["tiny"] - _LEAD and rise < _SPIKE):
        sys.exit(f"the wide model must end {_LEAD} below Tiny, with no rise of {_SPIKE}")


if __name__ == "__main__":
    main()
