"""`make width`: `recipe=fast` at 12 layers of width 384 against BERT-Tiny, on the same rows.

It fails unless the wide model ends 0.2 lower, with no spike on the way. On a GPU, add `--models wide base large`.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.commands import metrics
from benchmarks.study import Study, markdown, parser_for
from bertforge.train.monitor.charts import Line, line_chart
from bertforge.train.monitor.page import COLOURS

_WIDE = ["model=tiny", "model.layers=12", "model.hidden=384", "model.heads=6", "model.intermediate=1536"]
_LEAD, _SPIKE = 0.2, 0.5


def _losses(run: Path) -> np.ndarray:
    return np.array([row["mlm_loss"] for row in metrics(run, "mlm_loss")], float)


def _final_loss(run: Path) -> float:
    return metrics(run, "val_mlm_loss")[-1]["val_mlm_loss"]


def _rises(losses: np.ndarray) -> np.ndarray:
    """Of each step's loss, above the lowest mean of ten steps in a row before it."""
    means = [losses[max(step - 10, 0) : step].mean() for step in range(1, len(losses))]
    return np.maximum(losses[1:] - np.minimum.accumulate(means), 0)


def largest_rise(losses: np.ndarray, of_tiny: np.ndarray) -> float:
    """Beyond Tiny's at the same step: a hard batch is hard for both, and is no spike."""
    return float((_rises(losses) - _rises(of_tiny)).max())


def main() -> None:
    parser = parser_for(__doc__, steps=500, batch_size=16)
    parser.add_argument("--models", nargs="+", default=["wide"], help="wide, or sizes that model= takes")
    study = Study("width", options := parser.parse_args())
    job = [f"data={study.shards('none')}", "recipe=fast", f"steps={options.steps}", f"batch_size={options.batch_size}"]
    job += ["log_every=1", "validation.every=0", "checkpoint.every=50", "checkpoint.keep=1"]
    rows, lines, failed = [], [], []
    for name, colour in zip(["tiny", *options.models], COLOURS, strict=False):
        run = study.pretrain(name, *job, *(_WIDE if name == "wide" else [f"model={name}"]))
        lead = _final_loss(study.folder / "tiny") - _final_loss(run)
        rise = largest_rise(_losses(run), _losses(study.folder / "tiny"))
        rows.append([name, f"{_final_loss(run):.3f}", f"{lead:.3f}", f"{rise:.2f}"])
        lines.append(Line(name, list(enumerate(_losses(run), 1)), colour, "-"))
        if name != "tiny" and not (lead >= _LEAD and rise < _SPIKE):
            failed.append(name)
    table = markdown(["model", "validation loss", "below Tiny's", "largest rise against Tiny's"], rows)
    study.publish(table, line_chart("Training masked-LM loss", lines, "step", legend=True))
    if failed:
        sys.exit(f"{', '.join(failed)} must end {_LEAD} below Tiny, with no rise of {_SPIKE}")


if __name__ == "__main__":
    main()
