import re

import pytest

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.checks.unused_keys import warnings_for
from bertforge.cli.config import compose_settings
from support.commands import bertforge, error_of


def warnings_of(command, *words):
    arguments = parse_arguments(list(words))
    return list(warnings_for(compose_settings(command, arguments), arguments.overrides))


@pytest.mark.parametrize(
    ("command", "unused", "beside", "but_not_beside"),
    [
        ("pretrain", "optimizer.muon_scale=2", "optimizer=lamb", "recipe=fast"),
        ("pretrain", "kernel_fallback=true", "kernels=triton", "kernels=auto"),
        ("pretrain", "epochs=2", "steps=3 phase2.steps=1", "phase2.steps=1"),
        ("pretrain", "steps=2", "tokens=1e6", "seed=1"),
        ("pretrain", "phase2.share=0.2", "steps=5", "gpu_hours=5"),
        ("pretrain", "phase2.lr=1e-4", "tokens=1e6 phase2.share=0", "tokens=1e6"),
        ("pretrain", "warmup=0.2", "warmup_steps=5", "phase2.warmup_steps=5"),
        ("pretrain", "phase2.warmup=0.2", "phase2.warmup_steps=5", "warmup_steps=5"),
        ("pretrain", "decay_power=2", "schedule=cosine", "schedule=polynomial"),
        ("pretrain", "phase2.epochs=2", "phase2.steps=1", "model=tiny"),
        ("pretrain", "phase2.warmup=0.2", "phase2.steps=0", "phase2.steps=1"),
        ("pretrain", "phase2.lr_share=0.2", "phase2.lr=1e-3", "optimizer.lr=1e-3"),
        ("pretrain", "short_rows.until=0.3", "model=tiny", "short_rows.first=8"),
        ("pretrain", "short_rows.hold=0.7", "short_rows.first=8", "short_rows.first=8 short_rows.until=0.9"),
        ("pretrain", "fresh_masks=false", "recipe=fast", "recipe=fast mask_rate=null"),
        ("pretrain", "model.neighbour_start=true", "init=x", "model=tiny"),
        ("pretrain", "probe.every=5", "model=tiny", "probe.task=ner probe.data=x"),
        ("finetune", "epochs=2", "steps=3", "seed=1"),
        ("finetune", "checkpoint.best=false", "select=best", "select=last"),
        ("finetune", "optimizer.muon_scale=2", "optimizer=muon freeze=true", "optimizer=muon"),
        ("preprocess", "dask.slurm=true", "dask.address=a", "runner=dask"),
        ("vocab", "workers=2", "words=a", "input=a"),
    ],
)
def test_a_key_is_named_only_where_it_has_no_effect(command, unused, beside, but_not_beside, two_lengths):
    data = [f"data={two_lengths}"] if command == "pretrain" else []
    (warning,) = warnings_of(command, *data, unused, *beside.split())
    assert warning.startswith(f"{unused.partition('=')[0]} has no effect: ")
    assert not warnings_of(command, *data, unused, *but_not_beside.split())


def test_the_shards_decide_what_is_said_of_phase_2(shards, two_lengths):
    (warning,) = warnings_of("pretrain", f"data={shards}", "steps=5", "phase2.steps=2")
    assert "phase2.steps has no effect" in warning and "holds one length" in warning
    for data in (shards, two_lengths):
        assert not warnings_of("pretrain", f"data={data}", "steps=5", "phase2.steps=0")


def test_the_command_prints_the_warnings(tmp_path):
    job = ["finetune", "task=glue", "init=a", "data=b", "out=c", "health.patience=3", "wandb.mode=online"]
    stderr = bertforge(*job, "offline=true", expect=1, cwd=tmp_path, WANDB_RUN_ID="one").stderr
    assert re.findall(r"warning: (\S+)", stderr) == ["wandb.mode=online", "WANDB_RUN_ID", "health.patience"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sync a b", "sync takes one run, but 2 are named"),
        ("sync a wandb.mode=disabled", "leaves sync nothing to do"),
        ("report runs=a b", 'and so is the plain word "b"'),
        ("finetune task=ner init=a data=b out=c seeds=2 wandb.id=d", "wandb.id names one run"),
    ],
)
def test_a_line_that_cannot_be_obeyed_is_refused(line, message, tmp_path):
    assert message in error_of(*line.split(), cwd=tmp_path)
