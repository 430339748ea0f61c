"""`recipe=fast` at each width, and what the user's keys, files and stored runs do to it."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
import yaml

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.config import Config
from bertforge.files.errors import UserError
from bertforge.train.run_folder import RunFolder
from support.commands import bertforge, read_metrics
from support.ranks import plan_of

GLOBAL = "# @package _global_\n"
TINY, BASE = (32, 8, 1.5e-3, None), (1024, 256, 5e-4, 0.15)
WIDE = "model=tiny model.layers=1 model.hidden=320 model.intermediate=8 recipe=fast steps=4 phase2.steps=0"


@pytest.fixture(autouse=True)
def home(two_lengths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shards").symlink_to(two_lengths)


def numbers(line):
    plan = plan_of(["data=shards", "out=run", *line.split()])
    first, second = plan.phases
    return first.batch_size, second.batch_size, first.schedule.lr, plan.settings.mask_rate_end


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("model=tiny", TINY),
        ("model=mini", TINY),
        ("model=mini batch_size=128", (128, 8, 1.5e-3, None)),
        ("model=base model.hidden=384", (128, 32, 0.001, None)),
        ("model=small", (256, 64, 7.5e-4, None)),
        ("model=base", BASE),
        ("model=large", (2048, 512, 3.75e-4, 0.25)),
        ("model=large model.hidden=4096", (8192, 2048, 9.375e-5, 0.25)),
        ("batch_size=16", (16, 4, 5e-4, 0.15)),
        ("batch_size=32 optimizer.lr=1.5e-3 phase2.batch_size=3", (32, 3, 1.5e-3, 0.15)),
        ("mask_rate=0.35", (1024, 256, 5e-4, None)),
        ("~mask_rate_end", (1024, 256, 5e-4, None)),
        ("mask_rate=0.5 mask_rate_end=0.2", (1024, 256, 5e-4, 0.2)),
        ("optimizer=adamw", (1024, 256, 1e-4, 0.15)),
        ("optimizer=muon", BASE),
        ("objective=rtd", (1024, 256, 5e-4, None)),
        ("by_size=[]", TINY),
        ("by_size=[optimizer.lr]", (32, 8, 5e-4, None)),
    ],
)
def test_keys_follow_the_width_unless_they_are_given(line, expected):
    assert numbers(f"recipe=fast {line}") == expected


@pytest.mark.parametrize(
    ("name", "text", "line", "expected"),
    [
        ("recipe/mine", GLOBAL + "defaults: [fast]\nbatch_size: 32", "recipe=mine", (32, 8, 5e-4, 0.15)),
        ("optimizer/mine", "name: muon\nlr: 2.0e-3", "recipe=fast optimizer=mine", (1024, 256, 2e-3, 0.15)),
        ("my", "defaults: [{optimizer: adamw}, {recipe: fast}]", "-cn my", BASE),
        ("my", "optimizer: {lr: 1.5e-3}", "-cn my recipe=fast", (1024, 256, 1.5e-3, 0.15)),
    ],
)
def test_a_users_file_counts_as_given(name, text, line, expected):
    path = Path(f"conf/{name}.yaml")
    path.parent.mkdir(parents=True)
    path.write_text(text)
    assert numbers(f"-cd conf {line}") == expected


def test_the_width_may_come_from_init(vocab):
    config = transformers.BertConfig(vocab_size=601, hidden_size=384, num_hidden_layers=1, intermediate_size=8)
    transformers.BertForPreTraining(config).save_pretrained(shutil.copytree(vocab, "model"))
    assert numbers("recipe=fast init=model") == (128, 32, 0.001, None)


def test_a_printed_config_has_the_final_numbers_and_is_not_scaled_again():
    Path("printed.yaml").write_text(printed := bertforge("pretrain", "recipe=fast", "--cfg", "job").stdout)
    assert yaml.safe_load(printed)["batch_size"] == 1024 and numbers("-cn printed.yaml") == BASE


@pytest.mark.parametrize(("more", "count"), [("model=base", 1), ("model=mini", 0), ("optimizer.lr=1e-3", 0)])
def test_a_reference_to_a_key_that_will_change_gets_a_warning(more, count):
    config = Config("pretrain", parse_arguments(["recipe=fast", "out=lr-${optimizer.lr}", more]))
    assert len(list(config.stale_references(config.settings()))) == count


def start(line):
    bertforge("pretrain", *line.split(), "checkpoint.every=2", "log_every=1", "peak_tflops=1", "wandb.mode=disabled")


def cut_back(run):
    shutil.rmtree(f"{run}/model")
    shutil.rmtree(f"{run}/checkpoints/step-00000004")


def checked(line):
    plan = plan_of(line.split())
    RunFolder(plan.settings.out).check(plan)
    return plan.settings.batch_size, plan.settings.optimizer.lr


@pytest.mark.slow
def test_a_run_stores_its_numbers_and_a_key_that_was_given_cannot_be_dropped():
    start(f"data=shards {WIDE} out=run batch_size=6")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (stored["by_size"], stored["optimizer"]["lr"]) == ([], 0.0012)
    assert max(row["lr"] for row in read_metrics(Path("run"))) == pytest.approx(0.0012)
    for line in (f"data=shards {WIDE} out=run batch_size=6", "out=run", "-cn run out=again"):
        assert checked(line) == (6, 0.0012)
    with pytest.raises(UserError, match="batch_size is 6 there and 64 here"):
        checked(f"data=shards {WIDE} out=run")


@pytest.mark.slow
def test_a_run_from_before_the_rule_keeps_its_numbers_on_every_resume_and_in_its_branches():
    line = f"data=shards {WIDE}"
    start(f"{line} out=old by_size=[]")
    for path in (Path("old/run.json"), Path("old/config.yaml")):  # JSON is YAML too
        stored = json.loads(path.read_text()) if path.suffix == ".json" else yaml.safe_load(path.read_text())
        path.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"by_size", "mask_rate_end"}}))
    weights = Path("old/model/model.safetensors").read_bytes()

    cut_back("old")
    start(f"{line} out=old")
    assert Path("old/model/model.safetensors").read_bytes() == weights
    assert checked(f"{line} out=old") == (32, 1.5e-3)  # although the resume has written its records anew

    branch = f"{line} out=branch resume_from=old/checkpoints/step-00000002"
    start(branch)
    assert Path("branch/model/model.safetensors").read_bytes() == weights
    shutil.rmtree("old")
    assert checked(branch) == (32, 1.5e-3)
