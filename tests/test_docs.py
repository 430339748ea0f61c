"""The manual's commands and Python lines, run as they stand on small files of the same names."""

import re
import shutil
import sys
import sysconfig

import pytest

from support.commands import REPOSITORY, execute
from support.task_files import write_task_files


@pytest.mark.parametrize(
    ("page", "results"),
    [
        ("finetuning", ["runs/reviews/scores.json", "predictions.csv", "runs/glue/scores.json", "runs/ner/model"]),
        ("features", ["vectors.npy", "words.parquet", "runs/cnn/scores.json"]),
    ],
)
def test_a_pages_examples_run(page, results, small_model, tmp_path):
    write_task_files(tmp_path, count=24)
    shutil.copytree(small_model, tmp_path / "runs/base/model")
    (tmp_path / "texts.txt").write_text("The first text.\nThe second.\n")
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (REPOSITORY / f"docs/{page}.md").read_text(), re.DOTALL)
    assert {language for language, _ in blocks} == {"sh", "python"}
    for language, code in blocks:
        command = ["bash", "-e", "-c", code] if language == "sh" else [sys.executable, "-c", code]
        execute(command, cwd=tmp_path, PATH=f"{sysconfig.get_path('scripts')}:/usr/bin:/bin", WANDB_MODE="disabled")
    assert all((tmp_path / name).exists() for name in results)


def test_every_link_in_the_manual_leads_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings
            ], anchor
