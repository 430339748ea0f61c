"""Whole commands on the pretend GPU, with the waits for the device that each training step made.

usage: python -m benchmarks.pretend_cuda support.pretend_jobs FOLDER JSON_JOBS
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from benchmarks.pretend_cuda import tensors
from bertforge.cli.arguments import parse_arguments
from bertforge.cli.config import compose_settings
from bertforge.files.processes import run_without_teardown
from bertforge.model import batch
from bertforge.model.families.bert import BertLayer
from bertforge.train.commands import finetune, pretrain
from bertforge.train.distributed.placement import Placement, launched_placement
from bertforge.train.distributed.ranks import join_ranks
from bertforge.train.monitor.speed import SpeedMeter
from bertforge.train.tuning import choice as tuning
from support import interpreter


def peeking(self, x, *rest, forward=BertLayer.forward):
    assert x.isfinite().all()
    return forward(self, x, *rest)


FAULTS = {
    "ids on the host": patch.object(batch, "to_device", lambda values, device: torch.from_numpy(values)),
    "unpinned copy": patch.object(batch, "to_device", lambda values, device: torch.from_numpy(values).to(device)),
    "peeking": patch.object(BertLayer, "forward", peeking),
}


def run_job(name, command, arguments, folder):
    """The waits of each step and its save, but for the last step, which validates."""
    steps, timed = [], SpeedMeter.timed

    def recorded(meter, batches):
        for rows in timed(meter, batches):
            tensors.waits.clear()
            yield rows
            steps.append(list(tensors.waits))

    settings = compose_settings(command, parse_arguments([*arguments, f"out={folder}/{name}", "device=cuda"]))
    with (
        patch.object(SpeedMeter, "timed", recorded),
        FAULTS.get(name, nullcontext()),
    ):
        try:
            {"pretrain": pretrain, "finetune": finetune}[command].run(settings, [])
        except RuntimeError as error:
            if name not in FAULTS:
                raise
            return str(error)
    return steps[:-1]


def main():
    folder, jobs = sys.argv[1], json.loads(sys.argv[2])
    interpreter.mend_bf16(pytest.MonkeyPatch())
    interpreter.mend_fp8(pytest.MonkeyPatch())
    tuning.SECONDS = 3600  # every candidate's code is to run, however slow the pretence
    with join_ranks(launched_placement() or Placement(), "cuda") as ranks:
        pretrain.own_ranks = finetune.own_ranks = lambda *_: nullcontext(ranks)
        outcomes = {name: run_job(name, command, arguments, folder) for name, (command, *arguments) in jobs.items()}
        Path(folder, f"rank-{ranks.rank}.json").write_text(json.dumps(outcomes))
    return 0


if __name__ == "__main__":
    run_without_teardown(main)
