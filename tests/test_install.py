"""The package as users get it: in a new environment outside the checkout.

The new environment borrows this one's dependencies, as a cluster user borrows a site's torch. With `-m fresh` the
tests install every dependency anew as well.
"""

import shutil
import sys
import sysconfig

import pytest

from support.commands import REPOSITORY, execute, read_metrics


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("source") / "bertforge"
    clutter = shutil.ignore_patterns(".*", "build", "dist", "data", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(REPOSITORY, folder, ignore=clutter)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "all"]):
        execute(["git", *command], cwd=folder)
    return folder


@pytest.mark.parametrize("dependencies", ["borrowed", pytest.param("fresh", marks=pytest.mark.fresh)])
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(form, dependencies, source, corpus, tmp_path):
    execute([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"])
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/bertforge"
    if form == "wheel":
        execute([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source])
    package = next(tmp_path.glob("*.whl")) if form == "wheel" else f"git+file://{source}"
    if dependencies == "borrowed":
        (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        execute([python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package])
    else:
        execute([python, "-m", "ensurepip"])
        execute([python, "-m", "pip", "install", "--constraint", source / "requirements.txt", package])

    for arguments in (
        ["vocab", f"input={corpus}", "out=vocab", "size=500"],
        ["preprocess", f"input={corpus}", "out=shards", "tokenizer=vocab", "seq_len=32", "dupe_factor=2", "workers=2"],
        ["pretrain", "data=shards", "out=run", "model=tiny", "steps=3", "batch_size=8", "nproc=2", "device=cpu"],
        ["fill-mask", "init=run", "text=a [MASK]", "kernels=triton"],
    ):
        execute([command, *arguments], cwd=tmp_path)
    assert read_metrics(tmp_path / "run")[-1]["step"] == 3

    if dependencies == "fresh":
        execute([python, "-m", "pip", "install", "--constraint", source / "requirements.txt", "transformers"])
    load = "transformers.BertForPreTraining.from_pretrained('run/model'); print(backend.__file__)"
    script = f"import transformers; from bertforge.kernels import backend; {load}"
    assert execute([python, "-c", script], cwd=tmp_path).stdout.startswith(str(tmp_path / "venv"))


def test_transformers_imports_inside_the_checkout():
    script = "from transformers import BertForPreTraining; import kernels; print(kernels.__file__)"
    assert "site-packages" in execute([sys.executable, "-c", script], cwd=REPOSITORY).stdout
