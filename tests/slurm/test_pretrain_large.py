"""The real script, on a real Slurm of two nodes with pretend GPUs."""

import sysconfig

import pytest
import torch
import transformers

from support import wandb_files
from support.commands import REPOSITORY, bertforge, read_metrics

SCRIPT = REPOSITORY / "slurm/pretrain_large.sh"
INSTALLED = {"BERTFORGE": f"{sysconfig.get_path('scripts')}/bertforge"}
TINY = ["model=tiny", "steps=6", "batch_size=16", "log_every=1", "model.dropout=0"]


@pytest.fixture
def home(shards, tmp_path):
    """A folder to submit from, with shards in the default place."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/shards").symlink_to(shards)
    return tmp_path


@pytest.mark.parametrize(("flag", "ranks"), [("--gpus-per-node=2", 4), ("--gres=gpu:1", 2)])
def test_two_nodes_train_as_one_process_does_and_log_one_wandb_run(flag, ranks, cluster, home):
    out = "runs/a b=é"
    state, log = cluster.submit(flag, SCRIPT, *TINY, "device=cpu", f"out={out}", cwd=home, **INSTALLED)
    assert state == "COMPLETED", log

    (file,) = (home / out).glob("wandb/offline-run-*/*.wandb")
    records = wandb_files.read_records(file)
    config, logged = wandb_files.config(records), [row for row in wandb_files.history(records) if "loss" in row]
    assert (config["resolved"]["ranks"], config["model"]["layers"], config["optimizer"]["name"]) == (ranks, 2, "lamb")
    assert [row["step"] for row in logged] == [1, 2, 3, 4, 5, 6]
    assert all(row["tokens_per_second"] > 0 and row["mfu"] > 0 for row in logged)

    bertforge("pretrain", *TINY, "recipe=nvidia", "device=cpu", "data=data/shards", "out=alone", cwd=home)
    alone = [row["loss"] for row in read_metrics(home / "alone")]
    assert [row["loss"] for row in logged] == pytest.approx(alone, abs=1e-4)
    assert transformers.BertForPreTraining.from_pretrained(home / out / "model").config.hidden_size == 128


def test_with_no_arguments_it_starts_large_on_eight_tasks_a_node(cluster, home):
    recorder = home / "record"
    recorder.write_text('#!/bin/sh\necho "$SLURMD_NODENAME $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $*"\n')
    recorder.chmod(0o755)
    state, log = cluster.submit(SCRIPT, cwd=home, BERTFORGE=recorder)
    rest = "0,1,2,3,4,5,6,7 pretrain data=data/shards out=runs/large model=large recipe=nvidia"
    assert state == "COMPLETED"
    assert sorted(log.splitlines()) == [f"node{node} {task} {rest}" for node in (1, 2) for task in range(8)]


def test_without_the_default_data_it_prints_the_command_that_makes_it(cluster, tmp_path):
    state, log = cluster.submit(SCRIPT, cwd=tmp_path)
    assert state == "FAILED" and "bertforge preprocess input=" in log and "out=data/shards" in log


@pytest.mark.skipif(torch.cuda.is_available(), reason="here torch can use a GPU")
def test_gpus_that_torch_cannot_use_stop_the_job(cluster, home):
    state, log = cluster.submit("--gpus-per-node=1", SCRIPT, *TINY, cwd=home, **INSTALLED)
    assert state == "FAILED" and "error: Slurm gave this job GPUs" in log and "Traceback" not in log
    assert not (home / "runs").exists()
