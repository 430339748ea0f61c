"""A checkpoint as `init`, `tokenizer` or `extend`."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from bertforge.files import checksums
from bertforge.tasks.api import Bert, UserError
from bertforge.tasks.trained import TrainedModel
from bertforge.train.checkpoint import checkpoints
from bertforge.train.checkpoint.export import export_checkpoint
from support.commands import error_of
from support.task_files import write_csv


def write_run(model, run, change=lambda weights: None):
    trained, weights = TrainedModel.open(str(model)), load_file(model / "model.safetensors")
    change(weights)
    checkpoint = checkpoints.path_of(run / "checkpoints", 4)
    moments = dict.fromkeys(("exp_avg", "exp_avg_sq"), weights)
    checkpoints.write_checkpoint(
        checkpoint, trained.config, trained.tokenizer, weights, moments, {"longest_trained": 32}
    )
    (run / "run.json").write_text("{}")
    return checkpoint


def zero_some(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(512))


@pytest.mark.slow
def test_every_command_gives_the_error_of_export_for_a_damaged_checkpoint(small_model, corpus, shards, tmp_path):
    checkpoint = write_run(small_model, tmp_path / "run")
    zero_some(checkpoint / "model.safetensors")
    write_csv(table := tmp_path / "rows.csv", [("text", "label"), ("a", 0), ("b", 1)])
    init, out = f"init={checkpoint}", f"out={tmp_path}/out"
    expected = error_of("export", f"checkpoint={checkpoint}", out)
    assert "model.safetensors is missing or does not match its checksum" in expected
    for command in (
        ["pretrain", init, f"data={shards}", "steps=1", out],
        ["finetune", init, "task=classify", f"data={table}", out],
        ["evaluate", init, f"data={table}"],
        ["predict", init, f"data={table}", out],
        ["embed", init, "text=a"],
        ["fill-mask", init, "text=a [MASK]"],
        ["preprocess", f"tokenizer={checkpoint}/vocab.txt", f"input={corpus}", out],
        ["vocab", f"extend={checkpoint}", f"input={corpus}", out],
    ):
        assert error_of(*command) == expected


@pytest.mark.parametrize("name", ["state.json", "tokenizer.json", "exp_avg.safetensors"])
def test_any_damaged_file_is_named(name, small_model, tmp_path):
    checkpoint = write_run(small_model, tmp_path)
    zero_some(checkpoint / name)
    with pytest.raises(UserError, match=f"{name} is missing or"):
        Bert(checkpoint)


def test_a_checkpoint_is_read_through_once_and_needs_no_moments(small_model, tmp_path, monkeypatch):
    checkpoint, read, checksum_of = write_run(small_model, tmp_path), [], checksums.checksum_of
    for path in checkpoint.glob("exp_avg*"):
        path.unlink()
    monkeypatch.setattr(checksums, "checksum_of", lambda path: read.append(path.name) or checksum_of(path))
    bert = Bert(checkpoint)
    bert.embed("a"), bert.encode("a"), bert.fill_mask("a [MASK]")
    assert read.count("model.safetensors") == 1


def test_another_trainers_state_is_not_taken_for_a_checkpoints(small_model, tmp_path):
    shutil.copytree(small_model, tmp_path / "model")
    (tmp_path / "model/state.json").write_text('{"epoch": 3}')
    assert Bert(tmp_path / "model").embed("a").shape == (1, 34)


def test_an_unfinished_run_points_to_its_checkpoints(small_model, tmp_path):
    checkpoint = write_run(small_model, tmp_path)
    for folder in (tmp_path, checkpoint.parent):
        with pytest.raises(UserError, match=f"Name a checkpoint, such as init={checkpoint}"):
            Bert(folder)
    shutil.rmtree(checkpoint)
    with pytest.raises(UserError, match="no model or checkpoint yet"):
        Bert(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_refused_though_their_checksum_is_right(value, small_model, tmp_path):
    name = "bert.encoder.layer.1.output.dense.weight"
    checkpoint = write_run(small_model, tmp_path, lambda weights: weights[name][3, 5].fill_(value))
    for use in (lambda: Bert(checkpoint).embed("a"), lambda: export_checkpoint(checkpoint, tmp_path / "out")):
        with pytest.raises(UserError, match=f"{name} has values that are not finite"):
            use()
