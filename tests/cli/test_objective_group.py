"""The ways to choose an objective all lead to the same settings."""

import json
from pathlib import Path

import pytest
import yaml

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.config import Config, compose_settings
from bertforge.cli.layers import DEFAULTS_VARIABLE
from bertforge.cli.sweep import Sweep
from bertforge.files.errors import UserError
from support.commands import bertforge

RTD = ("rtd", "muon", 0.15)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings_of(line):
    return compose_settings("pretrain", parse_arguments(line.split()))


def gist(settings):
    return settings.objective.name, settings.optimizer.name, settings.mask_rate


@pytest.mark.parametrize(
    ("defaults", "more"),
    [
        ("[]", "objective=rtd"),
        ("[{override /objective: rtd}]", ""),
        ("[{objective: rtd}]", ""),
        ("[{objective: rtd}, {recipe: fast}]", ""),
        ("[{recipe: fast}, _self_]", "objective=rtd"),
    ],
)
def test_a_file_may_choose_it_and_its_mask_rate_outranks_the_recipes(defaults, more):
    Path("my.yaml").write_text(f"defaults: {defaults}")
    assert gist(settings_of(f"-cn my.yaml {more}")) == RTD


def test_a_sweep_gives_each_objective_its_own_recipe():
    jobs = Sweep("pretrain", parse_arguments(["-m", "data=a", "out=r", "objective=mlm,rtd"])).jobs
    assert [gist(settings_of(" ".join(job.arguments.line()))) for job in jobs] == [("mlm", "lamb", None), RTD]


def test_a_job_scripts_recipe_is_only_for_masked_lm(monkeypatch):
    monkeypatch.setenv(DEFAULTS_VARIABLE, "data=shards out=run model=large recipe=nvidia")
    assert gist(settings_of("objective=mlm model=tiny")) == ("mlm", "lamb", None)
    assert gist(settings_of("objective=rtd")) == RTD and settings_of("objective=rtd").model.layers == 24
    assert gist(settings_of("objective=rtd recipe=nvidia")) == ("rtd", "lamb", 0.15)


def test_its_name_alone_is_refused_unless_it_changes_nothing():
    Path("my.yaml").write_text("objective: {name: rtd}")
    for line, remedy in [
        ("objective.name=rtd", "objective=rtd"),
        ("objective=rtd objective.name=mlm", "objective=mlm"),
        ("-cn my.yaml", "`- override /objective: rtd`"),
    ]:
        with pytest.raises(UserError, match=f"Write {remedy}"):
            settings_of(line)
    assert gist(settings_of("objective=rtd objective.name=rtd")) == RTD


def test_help_lists_the_objectives():
    assert "distill | mlm | rtd" in bertforge("pretrain", "--help").stdout


def test_out_alone_brings_back_the_objective_and_finds_the_teacher_from_another_folder(tmp_path):
    for folder in ("run", "there/teacher"):
        Path(folder).mkdir(parents=True)
    config = Config("pretrain", parse_arguments(["data=a", "objective=distill", "teacher=teacher"]))
    Path("run/config.yaml").write_text(yaml.safe_dump(config.tree()))
    Path("run/run.json").write_text(json.dumps({"started_in": str(tmp_path / "there")}))
    resumed = settings_of("out=run")
    assert (resumed.objective.name, resumed.teacher) == ("distill", str(tmp_path / "there/teacher"))
