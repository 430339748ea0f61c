"""The GPU's code path, through the real engine, on a device that refuses misplaced tensors and notes every wait."""

import json
import sys

import pytest

from support import ranks
from support.commands import REPOSITORY, execute, read_metrics

pytestmark = pytest.mark.slow

OWN_STEP = ["lamb", "adamw", "muon"]
MODERNBERT = ["model.family=modernbert", "model.hidden=32", "model.window=4", "optimizer=stableadamw"]

FP8 = ["precision=fp8", "model.hidden=32", "model.intermediate=48"]


def on_pretend_gpus(count, jobs, folder):
    """Each rank's outcomes."""
    rank = [sys.executable, "-m", "benchmarks.pretend_cuda", "support.pretend_jobs", str(folder), json.dumps(jobs)]
    launch = f"from bertforge.train.distributed.launch import run_local_ranks; run_local_ranks({rank!r}, {count})"
    execute([sys.executable, "-c", launch], cwd=REPOSITORY, PYTHONPATH=REPOSITORY / "tests", XDG_CACHE_HOME=folder)
    return [json.loads((folder / f"rank-{number}.json").read_text()) for number in range(count)]


@pytest.fixture(scope="module")
def job(small_job, short_validation):
    sizes = ["steps=3", "batch_size=4", "micro_batch_tokens=40", "checkpoint.every=1", "validation.every=0"]
    common = [*small_job, f"data={short_validation}", "wandb.mode=disabled"]
    return [*common, *sizes, "model.dropout=0", "optimizer.lr=3e-3"]


@pytest.fixture(scope="module")
def two_ranks(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretend")
    plain = ["pretrain", *job, "tune=false", "kernels=torch"]
    jobs = {name: [*plain, f"optimizer={name}"] for name in OWN_STEP}
    jobs |= {f"zero {stage}": [*plain, "optimizer=lamb", f"zero={stage}"] for stage in (2, 3)}
    jobs["triton"] = ["pretrain", *job, "tune=false", "optimizer=lamb"]
    jobs |= {f"fp8, zero {stage}": [*plain, *FP8, f"zero={stage}"] for stage in (1, 3)}
    return folder, on_pretend_gpus(2, jobs, folder)


@pytest.fixture(scope="module")
def one_rank(job, small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretend")
    (folder / "task.csv").write_text("text,label\n" + "a class,yes\nthe object,no\n" * 10)
    task = ["finetune", f"init={small_model}", "task=classify", f"data={folder}/task.csv", "steps=3", "batch_size=4"]
    plain = ["pretrain", *job, "tune=false", "kernels=torch"]
    jobs = dict.fromkeys(["unpinned copy", "peeking", "ids on the host"], plain)
    jobs["tuned"] = ["pretrain", *job, "model.dropout=0.1", "activation_checkpointing=true", "optimizer=lamb"]
    jobs["rtd"] = [*plain, "objective=rtd", "objective.sharing=detached"]
    jobs["distill"] = [*plain, "objective=distill", f"teacher={small_model}", "objective.mlm_weight=1"]
    jobs["finetune"] = [*task, "kernels=torch", "wandb.mode=disabled", "peak_tflops=1"]
    jobs["roberta"] = [*plain, "model.family=roberta"]
    jobs["modernbert"] = [*plain, *MODERNBERT]
    jobs["modernbert tuned"] = ["pretrain", *job, *MODERNBERT]
    # It takes the mean of its tokens, where BERT takes the first.
    jobs["modernbert finetune"] = [*jobs["finetune"], f"init={folder}/modernbert", "tune=false"]
    jobs["fp8"] = ["pretrain", *job, *FP8, "tune=false"]
    jobs["modernbert fp8"] = [*jobs["fp8"], *MODERNBERT]
    return folder, on_pretend_gpus(1, jobs, folder)[0]


def waits_only_for_the_update(steps):
    return len(steps) == 2 and all(len(waits) == 1 and "flat_step.py" in waits[0] for waits in steps)


@pytest.mark.parametrize("name", [*OWN_STEP, "triton", "fp8, zero 1"])
def test_a_step_and_its_save_wait_once_on_every_rank(name, two_ranks):
    for outcomes in two_ranks[1]:
        assert waits_only_for_the_update(outcomes[name]), outcomes[name]


@pytest.mark.parametrize("name", ["rtd", "distill"])
def test_a_second_model_adds_no_wait(name, one_rank):
    folder, outcomes = one_rank
    assert waits_only_for_the_update(outcomes[name]), outcomes[name]
    assert all(row["grad_norm"] > 0 for row in read_metrics(folder / name))


def test_every_stage_and_optimizer_follows_fp32_on_the_cpu(two_ranks, job, tmp_path):
    ranks.on_ranks(1, ranks.jobs, [[*job, f"optimizer={name}", f"out={tmp_path}/{name}"] for name in OWN_STEP])
    for name in [name for name in two_ranks[1][0] if "fp8" not in name]:
        expected = read_metrics(tmp_path / (name if name in OWN_STEP else "lamb"))
        for row, wanted in zip(read_metrics(two_ranks[0] / name), expected, strict=True):
            assert row["loss"] == pytest.approx(wanted["loss"], rel=0.003), name
            assert row["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=0.03), name


def test_a_run_tunes_itself_by_default_and_only_the_kernel_that_needs_a_real_gpu_is_dropped(one_rank):
    folder, outcomes = one_rank
    (tuning,) = json.loads((folder / "tuned/tuning.json").read_text())["tunings"]
    assert [one["name"] for trials in tuning["trials"].values() for one in trials if one["problem"]] == ["torch flash"]
    assert len(tuning["trials"]["attend"]) == 12 and waits_only_for_the_update(outcomes["tuned"])


@pytest.mark.parametrize("name", ["roberta", "modernbert", "modernbert tuned", "modernbert finetune"])
def test_the_other_families_wait_once_a_step(name, one_rank):
    assert waits_only_for_the_update(one_rank[1][name]), one_rank[1][name]


def test_modernberts_tuned_kernels_follow_pytorchs_and_only_flash_is_dropped(one_rank):
    folder, _ = one_rank
    (tuning,) = json.loads((folder / "modernbert tuned/tuning.json").read_text())["tunings"]
    assert {one["name"] for trials in tuning["trials"].values() for one in trials if one["problem"]} == {"torch flash"}
    tuned, plain = ([row["loss"] for row in read_metrics(folder / name)] for name in ("modernbert tuned", "modernbert"))
    assert tuned == pytest.approx(plain, rel=0.003)


@pytest.mark.parametrize("name", ["fp8", "modernbert fp8"])
def test_cuda_would_take_every_fp8_product_and_a_step_waits_once(name, one_rank):
    folder, outcomes = one_rank
    assert waits_only_for_the_update(outcomes[name]), outcomes[name]
    assert all(row["grad_norm"] > 0 and "fp8_saturated" in row for row in read_metrics(folder / name))


def test_fp8_gives_the_same_losses_with_either_set_of_kernels_and_at_any_stage(one_rank, two_ranks):
    expected = [row["loss"] for row in read_metrics(one_rank[0] / "fp8")]
    for name in ("fp8, zero 1", "fp8, zero 3"):
        assert [row["loss"] for row in read_metrics(two_ranks[0] / name)] == pytest.approx(expected, rel=0.003)


def test_fine_tuning_waits_once_a_step(one_rank):
    folder, outcomes = one_rank
    assert waits_only_for_the_update(outcomes["finetune"]) and (folder / "finetune/tuning.json").exists()


def test_a_tensor_on_the_wrong_device_and_hidden_waits_are_caught(one_rank):
    outcomes = one_rank[1]
    assert "on cuda:0 and on the CPU" in outcomes["ids on the host"]
    for name in ("unpinned copy", "peeking"):
        assert any("pretend_jobs.py" in wait for wait in outcomes[name][0]), outcomes[name]
