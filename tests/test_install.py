"""The package as users get it: in a new environment outside the checkout."""

import importlib.metadata
import json
import shutil
import sys
import sysconfig
import tomllib
from contextlib import suppress

import pytest
import transformers
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from support.commands import REPOSITORY, execute, read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("source") / "bertforge"
    listed = execute(["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=REPOSITORY).stdout
    for name in listed.splitlines():
        if (REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "all"]):
        execute(["git", *command], cwd=folder)
    return folder


def test_every_dependency_has_an_upper_bound_that_its_pin_is_within():
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    for requirement in map(Requirement, declared):
        assert "<" in [specifier.operator for specifier in requirement.specifier], requirement
        assert importlib.metadata.version(requirement.name) in requirement.specifier


def link_files(distribution, site):
    """With the bytecode that Python has written since it was installed, or torch would be compiled anew."""
    files = {file for file in distribution.files if not {"..", "__pycache__"} & set(file.parts)}
    for folder in {file.parent for file in files}:
        (site / folder).mkdir(parents=True, exist_ok=True)
        if distribution.locate_file(folder / "__pycache__").is_dir():
            files.add(folder / "__pycache__")
    for file in files:
        with suppress(FileExistsError):
            (site / file).symlink_to(distribution.locate_file(file))


def install_a_wheel_with_only_torch_pinned(python, source, folder):
    """pip chooses the newest of all else that our bounds allow, as it does for a user, and nothing more is there."""
    execute([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source])
    torch = f"torch=={Version(importlib.metadata.version('torch')).base_version}"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    chosen = json.loads(execute([*pip, "--dry-run", "--report=-", *folder.glob("*.whl"), torch]).stdout)["install"]

    # Unpacking takes minutes, so what the tests' own environment has in the chosen version is linked instead.
    at_hand = {(canonicalize_name(one.name), one.version): one for one in importlib.metadata.distributions()}
    missing = []
    for package in chosen:
        name, version = canonicalize_name(package["metadata"]["name"]), package["metadata"]["version"]
        if name != "bertforge" and (name, version) in at_hand:
            link_files(at_hand[name, version], next(folder.glob("venv/lib/*/site-packages")))
        else:
            missing.append(package["download_info"]["url"])
    execute([*pip, "--no-deps", "--no-compile", *missing])


def install_from_git_beside_borrowed_packages(python, source, folder):
    """As a cluster's user borrows the site's torch."""
    (next(folder.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    execute([python, "-m", "pip", "install", *options, f"git+file://{source}"])


def installed_by(install, source, folder):
    """The command of a new environment."""
    execute([sys.executable, "-m", "venv", "--without-pip", folder / "venv"])
    python = folder / "venv/bin/python"
    install(python, source, folder)
    script = "from bertforge.files import errors; print(errors.__file__)"
    assert execute([python, "-c", script], cwd=folder).stdout.startswith(str(folder / "venv"))
    return folder / "venv/bin/bertforge"


def test_an_installed_wheel_runs_the_main_job(source, corpus, tmp_path):
    command = installed_by(install_a_wheel_with_only_torch_pinned, source, tmp_path)
    # Without the tests' aids, Triton's interpreter takes seconds for each further head and layer.
    sizes = ["model=tiny", "model.layers=1", "model.hidden=32", "model.heads=1", "model.intermediate=64"]
    tuned = ["device=cpu", "kernels=triton", "tune=true", "optimizer=lamb"]
    logged = ["tensorboard=true", "wandb.log_model=true"]
    for arguments in (
        ["vocab", f"input={corpus}", "out=vocab", "size=500", "workers=1"],
        ["preprocess", f"input={corpus}", "out=shards", "tokenizer=vocab", "seq_len=32", "dupe_factor=2", "workers=2"],
        ["pretrain", "data=shards", "out=run", *sizes, "steps=3", "batch_size=8", "nproc=2", *tuned, *logged],
        ["pretrain", "-m", "--config-name=run", "out=sweep", "tokens=1e5", "gpu=h100", "dry_run=true"],
        ["evaluate", "-m", "hydra/launcher=submitit_local", "task=mlm", "init=run", "data=shards", "out=scores"],
        ["slurm", "out=slurm"],
        ["fill-mask", "init=run", "text=a [MASK]", "kernels=triton"],
        ["report", "run"],
    ):
        execute([command, *arguments], cwd=tmp_path, XDG_CACHE_HOME=tmp_path)
    assert read_metrics(tmp_path / "run")[-1]["step"] == 3 and (tmp_path / "run/tuning.json").exists()
    assert all((tmp_path / name).exists() for name in ("run/tensorboard", "scores/run/scores.json", "slurm/common.sh"))
    transformers.BertForPreTraining.from_pretrained(tmp_path / "run/model")


def test_a_copy_installed_from_git_trains(source, small_job, tmp_path):
    command = installed_by(install_from_git_beside_borrowed_packages, source, tmp_path)
    execute([command, "pretrain", *small_job, "steps=1", "kernels=triton", "batch_size=2", "out=run"], cwd=tmp_path)
    commit = execute(["git", "rev-parse", "--short=7", "HEAD"], cwd=source).stdout.strip()
    assert f"+{commit}" in (tmp_path / "run/model/README.md").read_text()
    transformers.BertForPreTraining.from_pretrained(tmp_path / "run/model")


def test_transformers_imports_inside_the_checkout():
    script = "from transformers import BertForPreTraining; import kernels; print(kernels.__file__)"
    assert "site-packages" in execute([sys.executable, "-c", script], cwd=REPOSITORY).stdout
