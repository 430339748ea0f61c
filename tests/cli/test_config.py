import importlib.util
import re
import sys

import pytest
import yaml

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.commands import COMMANDS
from bertforge.cli.config import compose_settings
from bertforge.files import keys
from bertforge.files.errors import UserError
from support.commands import bertforge, error_of, execute, launch


def settings_of(command, *words):
    return compose_settings(command, parse_arguments(list(words)))


@pytest.mark.parametrize("text", ["~/données/a=b,c [1].txt", "${oc.env:HOME}", "it's (x) *", "007", "true", "a\\b"])
def test_paths_and_text_are_taken_as_typed(text):
    assert settings_of("fill-mask", f"text={text}").text == text
    assert settings_of("vocab", f"input={text}").input == [text]


def test_lists():
    settings = settings_of("preprocess", "input=[é/*.txt, 'b,c']", "seq_len=[128,512]")
    assert (settings.input, settings.seq_len) == (["é/*.txt", "b,c"], [128, 512])
    assert settings_of("preprocess", "seq_len=64").seq_len == [64]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["model=large"], ("lamb", 6e-3, 65536, 24)),
        (["model=large", "optimizer=adamw"], ("adamw", 1e-4, 65536, 24)),
        (["recipe=paper"], ("adamw", 1e-4, 256, 12)),
        (["recipe=paper", "optimizer=lamb"], ("lamb", 6e-3, 256, 12)),
        (["optimizer.lr=1e-3", "model=large", "recipe=nvidia", "model=tiny"], ("lamb", 1e-3, 65536, 2)),
        (["init=x"], ("adamw", 5e-5, 64, None)),
    ],
)
def test_groups_compose_and_no_optimizer_inherits_anothers_rate(words, expected):
    settings = settings_of("pretrain", *words)
    assert (settings.optimizer.name, settings.optimizer.lr, settings.batch_size, settings.model.layers) == expected


def test_a_length_in_epochs_replaces_the_recipes_steps():
    settings = settings_of("pretrain", "epochs=2")
    assert (settings.steps, settings.epochs, settings.phase2.steps) == (None, 2, 1563)


def test_a_users_own_recipe(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("# @package _global_\ndefaults: [paper]\nsteps: 77\n")
    settings = settings_of("pretrain", "--config-dir", str(tmp_path), "recipe=mine")
    assert (settings.steps, settings.batch_size, settings.optimizer.name) == (77, 256, "adamw")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("stpes=3", "no key stpes. Did you mean steps?"),
        ("+lr=3", "Did you mean optimizer.lr?"),
        ("steps=many", "steps=many: expected a whole number"),
        ("steps=1,2", "To sweep, add -m"),
        ("optimizer.lr=", "expected a number"),
        ("optimizer.lr=nan", "not a finite number"),
        ("optimizer.betas=[a,b]", "expected a number"),
        ("optimizer.name=adamw", "optimizer=adamw"),
        ("steps=0", "too small"),
        ("zero=0", "Choose from 1, 2, 3"),
        ("model=huge", "Choose from base, large"),
        ("kernels=cuda", "Choose from auto, triton, torch"),
        ("out=", "out has no value"),
        ("--batch-size=3", "written as batch_size=3"),
    ],
)
def test_a_mistake_is_named(word, message):
    with pytest.raises(UserError, match=re.escape(message)):
        keys.check(settings_of("pretrain", "data=a", "out=b", word))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_key_and_cfg_prints_the_config(command):
    listed = re.findall(r"^  (\S+?)=", bertforge(command, "--help").stdout, re.MULTILINE)
    assert {name for name, _, _ in keys.walk(COMMANDS[command].settings())} <= set(listed)
    assert set(yaml.safe_load(bertforge(command, "--cfg", "job").stdout)) == set(vars(COMMANDS[command].settings()))


def test_help_and_cfg_show_the_values_that_the_command_line_leads_to():
    words = ["pretrain", "model=large", "phase2.steps=7"]
    shown = dict(re.findall(r"(?m)^  (\S+?=\S*) +(.*)", bertforge(*words, "--help").stdout))
    assert {"model.layers=24", "phase2.steps=7", "optimizer.lr=0.006"} <= set(shown)
    assert shown["data="].startswith("required: ") and shown["zero=1"].endswith("(1 | 2 | 3)")
    config = yaml.safe_load(bertforge(*words, "--cfg", "job").stdout)
    assert (config["model"]["layers"], config["phase2"]["steps"], config["optimizer"]["lr"]) == (24, 7, 0.006)


def test_a_mistake_is_one_line_and_an_exit_code(tmp_path):
    assert "Did you mean pretrain?" in error_of("pretain")
    assert "data has no value" in error_of("pretrain", "out=run", cwd=tmp_path)
    # This model is on the Hub but not in the cache, so only offline=true keeps it from being fetched.
    job = ["fill-mask", "init=google-bert/bert-base-uncased", "text=[MASK]", "offline=true"]
    assert "could not be fetched" in error_of(*job, cwd=tmp_path, start=launch, HF_HUB_CACHE=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("cli.main", "hydra numpy"),
        ("cli.dispatch", "torch apache_beam deepspeed wandb pyarrow"),
        ("preprocessing.commands.preprocess", "torch hydra"),
        ("preprocessing.commands.inspect", "torch hydra apache_beam"),
        ("model.huggingface", "hydra deepspeed pyarrow tokenizers transformers"),
        ("tasks.commands.fill_mask", "hydra deepspeed apache_beam transformers bertforge.train"),
        ("train.commands.pretrain", "hydra apache_beam transformers triton"),
    ],
)
def test_imports_run_one_way(module, forbidden):
    loaded = execute([sys.executable, "-c", f"import sys, bertforge.{module}; print(*sys.modules)"]).stdout.split()
    assert all(map(importlib.util.find_spec, forbidden.split())), "a name that does not exist is never loaded"
    assert f"bertforge.{module}" in loaded and not set(forbidden.split()) & set(loaded)


@pytest.mark.parametrize(
    ("spellings", "meant"),
    [
        (["true", "True", "1", "yes", "on", "'y'"], True),
        (["FALSE", "0", "no", "off", "'false'"], False),
        (["near"], "near"),
    ],
)
def test_dedup_takes_every_spelling_of_a_bool_and_near(spellings, meant, tmp_path, monkeypatch):
    for number, spelling in enumerate(spellings):
        monkeypatch.setenv("DEDUP", spelling.strip("'"))
        (plain := tmp_path / f"plain{number}.yaml").write_text(f"dedup: {spelling}")
        (referred := tmp_path / f"referred{number}.yaml").write_text("dedup: ${oc.env:DEDUP}")
        for word in (f"dedup={spelling}", f"--config-name={plain}", f"--config-name={referred}"):
            assert repr(settings_of("preprocess", word).dedup) == repr(meant)


@pytest.mark.parametrize("value", ["nearly", "null", "0.8", "[near]"])
def test_dedup_refuses_anything_else(value):
    with pytest.raises(UserError, match=r"is not known\. Choose from true, false, near"):
        settings_of("preprocess", f"dedup={value}")
