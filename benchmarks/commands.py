"""Running the real command from a benchmark, and reading what it leaves."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

BERTFORGE = [sys.executable, "-P", "-m", "bertforge.cli"]
TINY = "google/bert_uncased_L-2_H-128_A-2"


def bertforge(*arguments: object) -> int:
    """Returns the command's peak memory in bytes."""
    with subprocess.Popen([*BERTFORGE, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as job:
        assert job.stderr
        messages = job.stderr.read()
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(messages.decode(errors="replace")[-3000:])
    return 1024 * usage.ru_maxrss


def finetune(out: Path, *arguments: object) -> dict[str, Any]:
    """A finished run is not trained again, so a benchmark that was cut short goes on."""
    bertforge("finetune", "wandb.mode=disabled", *arguments, f"out={out}")
    return json.loads((out / "scores.json").read_text())


def metrics(run: Path, key: str) -> list[dict[str, Any]]:
    return [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if key in row]


def run_pretrain(*arguments: str) -> list[dict[str, Any]]:
    """The training rows of a run in a temporary folder, one for every step."""
    defaults = ["nproc=1", "log_every=1", "checkpoint.every=0", "checkpoint.best=false", "wandb.mode=disabled"]
    with tempfile.TemporaryDirectory() as out:
        bertforge("pretrain", *defaults, *arguments, f"out={out}", "offline=true")
        return metrics(Path(out), "loss")


def with_spread(scores: dict[str, Any], name: str) -> str:
    return f"{scores[name]:.1f}" + (f" ± {scores['spread'][name]:.1f}" if "spread" in scores else "")
