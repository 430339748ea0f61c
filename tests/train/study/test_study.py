"""The study's checks and its table. tests/slurm/test_study_script.py runs all of it."""

import json
import shutil
from pathlib import Path

import pytest

from bertforge.cli.dispatch import checked_settings
from bertforge.files.errors import UserError
from bertforge.train.commands import study as command
from bertforge.train.commands.study_checks import jobs_left
from bertforge.train.study.jobs import Study
from bertforge.train.study.table import as_markdown, model_result, task_score
from support.task_files import write_task_files


@pytest.fixture
def settings_of(shards, small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(write_task_files(tmp_path, count=8))
    words = [f"data={shards}", "glue=glue", "out=study", "gpu_hours=5", "model=tiny", "lrs=[1e-4,2e-5]", "seeds=2"]
    words += [f"teacher={small_model}", f"baseline={small_model}", "finetune=max_len=32"]
    return lambda *more: checked_settings("study", [*words, *more])


def test_every_model_gets_one_budget_and_one_protocol(settings_of):
    jobs = jobs_left(Study(settings_of()), checked_settings)
    pretrainings, tunings = (
        [checked_settings(name, job.words) for job in jobs if job.command == name] for name in ("pretrain", "finetune")
    )
    assert [(one.objective.name, one.gpu_hours, one.optimizer.name) for one in pretrainings] == [
        (name, 5, "muon") for name in ("mlm", "rtd", "distill")
    ]
    assert [one.init for one in tunings[2::2]] == [one.out for one in pretrainings]
    assert [job.after for job in jobs[3::2]] == [None, "mlm", "rtd", "distill"]
    assert len({one.out for one in tunings}) == 8
    protocols = [vars(one) | {"init": None, "out": None} for one in tunings]
    assert protocols == protocols[:2] * 4 and not Path("study").exists()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("trial_steps=2", "needs one length"),
        ("lrs=[1e-4,1e-4]", "has a value twice"),
        ("glue=conll", "holds no GLUE task"),
        ("pretrain=out=elsewhere", "which the study sets"),
        ("pretrain=batch_sise=3", "Did you mean batch_size"),
        ("finetune=seeds=1", "which the study sets"),
        ("finetune=max_len=600", "too few positions"),
        ("finetune=wandb.notes='a", "not closed"),
        ("out=conll", "eng.testa"),
    ],
)
def test_a_mistake_is_refused_before_any_job(word, message, settings_of):
    with pytest.raises(UserError, match=message):
        command.run(settings_of(word), checked_settings)


def test_so_are_a_teacher_of_other_tokens_and_a_broken_task(settings_of, small_model):
    other = Path(shutil.copytree(small_model, "other"))
    for name in ("vocab.txt", "tokenizer.json"):
        (other / name).write_text((other / name).read_text().replace("object", "thing"))
    with pytest.raises(UserError, match="tokenizer"):
        command.run(settings_of("teacher=other"), checked_settings)
    with open("glue/MRPC/dev.tsv", "a") as file:
        file.write("8\tone\ttwo\tperhaps\n")
    with pytest.raises(UserError, match="perhaps"):
        command.run(settings_of(), checked_settings)
    Path("glue/MRPC/dev.tsv").unlink()
    with pytest.raises(UserError, match="MRPC has no dev file"):
        command.run(settings_of(), checked_settings)


def test_scores_of_a_model_that_is_gone_are_not_taken_for_the_next_ones(settings_of):
    Path("study/glue/rtd").mkdir(parents=True)
    with pytest.raises(UserError, match="a model that is gone"):
        command.run(settings_of(), checked_settings)


def test_a_task_counts_as_in_glue():
    assert task_score("cola", {"matthews": 50.0, "accuracy": 80.0}) == 50
    assert task_score("qqp", {"f1": 80.0, "accuracy": 90.0}) == 85
    assert task_score("mnli", {"accuracy": 80.0, "mismatched": {"accuracy": 82.0}}) == 81


def test_each_task_takes_the_rate_with_the_best_mean_and_not_the_best_seed(settings_of):
    shutil.copytree("glue/MRPC", "glue/WNLI")
    study = Study(settings_of())
    given = {("mrpc", 1e-4): (90, 50), ("mrpc", 2e-5): (80, 84), ("stsb", 1e-4): (60, 62), ("stsb", 2e-5): (10, 20)}
    for (task, lr), scores in given.items():
        with pytest.raises(UserError, match="has no scores yet"):
            model_result(study, "baseline")
        for run, score in zip(study.seeds_of("baseline", lr, task), scores, strict=True):
            run.mkdir(parents=True)
            (run / "scores.json").write_text(
                json.dumps(dict.fromkeys(("f1", "accuracy", "pearson", "spearman"), score))
            )
    result = model_result(study, "baseline")
    assert {task: one["lr"] for task, one in result["tasks"].items()} == {"mrpc": 2e-5, "stsb": 1e-4}
    assert "| 82.0 ± 2.8 | 61.0 ± 1.4 | 71.5 ± 2.1 |" in as_markdown(study, {"baseline": result})
