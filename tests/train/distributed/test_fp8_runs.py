"""`precision=fp8` in whole runs, on real ranks."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import ranks
from support.commands import bertforge, contents, error_of, model_of, read_metrics

pytestmark = pytest.mark.slow

SIZES = ["model.hidden=32", "model.intermediate=48"]
KINDS = {
    "bert": [],
    "modernbert": ["model.family=modernbert", "model.window=4", "optimizer=stableadamw"],
    "roberta": ["model.family=roberta", "activation_checkpointing=true"],
    "rtd": ["objective=rtd"],
}
ELSEWHERE = {"one rank": ["precision=fp8"], "in bf16": ["precision=bf16"], "fewer": ["precision=fp8", "bf16_layers=1"]}


def state_at(run, step):
    return json.loads((run / f"checkpoints/step-{step:08}/state.json").read_text())


def peaks_at(run, step):
    return [peak for own in state_at(run, step)["fp8_peaks"].values() for peak in own.values()]


def losses(run):
    return [row["loss"] for row in read_metrics(run)]


def cut_after_step_2(run, name):
    cut = shutil.copytree(run, run.with_name(name), symlinks=True)
    shutil.rmtree(cut / "model")
    shutil.rmtree(cut / "checkpoints/step-00000004")
    return f"out={cut}"


@pytest.fixture(scope="module")
def job(small_job, short_validation):
    sizes = [*SIZES, "steps=4", "micro_batch_tokens=100", "checkpoint.every=2", "validation.every=0"]
    return [*small_job, f"data={short_validation}", *sizes, "optimizer.lr=3e-3", "wandb.mode=disabled"]


@pytest.fixture(scope="module")
def runs(job, tmp_path_factory):
    """Without dropout, whose masks depend on the ranks, but for the run that is resumed on the same ones."""
    folder, plain = tmp_path_factory.mktemp("fp8"), [*job, "model.dropout=0"]
    two = {f"zero {stage}": [*plain, f"zero={stage}", "precision=fp8"] for stage in (1, 2, 3)}
    two |= {"dropout": [*job, "precision=fp8", "zero=2"], "bert bf16": [*plain, "precision=bf16"]}
    ranks.on_ranks(2, ranks.jobs, [[*line, f"out={folder}/{name}"] for name, line in two.items()])
    ranks.on_ranks(2, ranks.jobs, [[*two["dropout"], cut_after_step_2(folder / "dropout", "resumed")]])

    kinds = KINDS | {"distill": ["objective=distill", f"teacher={folder}/bert bf16/model", "objective.mlm_weight=1"]}
    one = [[*plain, *keys, cut_after_step_2(folder / "zero 3", name)] for name, keys in ELSEWHERE.items()]
    one += [[*plain, "precision=fp8", cut_after_step_2(folder / "bert bf16", "from bf16")]]
    for name, keys in kinds.items():
        one += [[*plain, *keys, f"precision={own}", f"out={folder}/{name} alone {own}"] for own in ("bf16", "fp8")]
    ranks.on_ranks(1, ranks.jobs, one)
    return folder


@pytest.mark.parametrize("name", [*KINDS, "distill"])
def test_every_family_and_objective_follows_bf16(name, runs):
    fp8, bf16 = (read_metrics(runs / f"{name} alone {precision}") for precision in ("fp8", "bf16"))
    assert [row["loss"] for row in fp8] == pytest.approx([row["loss"] for row in bf16], rel=0.005)
    assert [row["grad_norm"] for row in fp8] == pytest.approx([row["grad_norm"] for row in bf16], rel=0.05)
    assert fp8[0]["grad_norm"] != bf16[0]["grad_norm"] and "fp8_saturated" not in bf16[0]
    assert all(0 <= row["fp8_saturated"] < 1e-3 and 0 <= row["fp8_underflowed"] < 1e-2 for row in fp8)
    assert len(peaks := peaks_at(runs / f"{name} alone fp8", 4)) == 2 * 4 * 3 and min(peaks) > 0


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_stage_and_the_number_of_ranks_change_neither_the_losses_nor_the_stored_peaks(stage, runs):
    run, alone = runs / f"zero {stage}", runs / "bert alone fp8"
    assert losses(run) == pytest.approx(losses(alone), rel=0.002)
    assert peaks_at(run, 2) == pytest.approx(peaks_at(alone, 2), rel=0.2)


def test_a_run_resumes_bit_for_bit(runs):
    whole, resumed = runs / "dropout", runs / "resumed"
    assert model_of(resumed) == model_of(whole) and losses(resumed) == losses(whole)
    assert all(state_at(resumed, 4)[part] == state_at(whole, 4)[part] for part in ("fp8_peaks", "health"))


def test_one_rank_goes_on_with_the_peaks_of_two(runs):
    assert losses(runs / "one rank") == pytest.approx(losses(runs / "zero 3"), rel=0.002)
    before, after = peaks_at(runs / "zero 3", 2), peaks_at(runs / "one rank", 4)
    decayed = [peak == pytest.approx(old * 0.5 ** (2 / 32), rel=1e-12) for old, peak in zip(before, after, strict=True)]
    assert any(decayed) and after == pytest.approx(peaks_at(runs / "zero 3", 4), rel=0.2)


def test_a_resume_may_switch_either_way(runs):
    for name, in_fp8 in {"in bf16": [True, True, False, False], "from bf16": [False, False, True, True]}.items():
        assert ["fp8_saturated" in row for row in read_metrics(runs / name)] == in_fp8
        assert ("fp8_peaks" in state_at(runs / name, 4)) == in_fp8[-1]
        assert losses(runs / name) == pytest.approx(losses(runs / "bert bf16"), rel=0.005)
    assert all(".layer.1." in name for name in state_at(runs / "fewer", 4)["fp8_peaks"])


def test_the_export_is_as_in_bf16(runs):
    fp8, bf16 = runs / "zero 1/model", runs / "bert bf16/model"
    assert (
        contents(fp8).keys() == contents(bf16).keys() and contents(fp8)["config.json"] == contents(bf16)["config.json"]
    )
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (fp8, bf16))
    assert ours.keys() == theirs.keys() and {one.dtype for one in ours.values()} == {torch.float32}
    assert not any(transformers.BertForPreTraining.from_pretrained(fp8, output_loading_info=True)[1].values())


def test_a_task_is_fine_tuned_in_fp8_unless_its_layers_are_frozen(runs, tmp_path):
    (tmp_path / "task.csv").write_text("text,label\n" + "a class,yes\nthe object,no\n" * 20)
    task = ["finetune", f"init={runs}/zero 1/model", "task=classify", f"data={tmp_path}/task.csv", "precision=fp8"]
    task += ["steps=30", "batch_size=8", "optimizer.lr=3e-3", "wandb.mode=disabled", "peak_tflops=1", "device=cpu"]
    assert "freeze=true trains none" in error_of(*task, "freeze=true", f"out={tmp_path}/frozen")
    assert "in FP8," not in bertforge(*task, f"out={tmp_path}/run").stderr
    assert json.loads((tmp_path / "run/scores.json").read_text())["accuracy"] == 100
    assert "fp8_underflowed" in read_metrics(tmp_path / "run")[-1]


def test_an_infinite_gradient_is_skipped_and_leaves_the_peaks_alone(job, tmp_path):
    ranks.on_ranks(
        2, ranks.infinite_gradient_in_fp8, [*job, "precision=fp8", f"out={tmp_path}/run"], tmp_path / "outcome"
    )
    outcome = json.loads((tmp_path / "outcome").read_text())
    assert outcome["norm"] is None and outcome["peaks before"] == outcome["peaks after"]


def test_a_run_warns_when_a_layers_values_jump(job, tmp_path):
    printed = ranks.on_ranks(1, ranks.with_a_jump, [*job, "precision=fp8", f"out={tmp_path}"]).stderr
    assert "step 3: in FP8, " in printed and "of bert.encoder.layer.1." in printed and printed.count("in FP8, ") == 1
    assert [row["fp8_saturated"] > 0.005 for row in read_metrics(tmp_path)] == [False, False, True, False]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["model.intermediate=53"], "multiples of 16, and model.intermediate is 53"),
        (["bf16_layers=2"], "none of the model's 2 layers"),
        (["dry_run=true", "gpu=a100"], "the A100 SXM 80 GB has none"),
    ],
)
def test_what_cannot_run_in_fp8_is_refused(keys, words, job, tmp_path):
    assert words in error_of("pretrain", *job, "precision=fp8", *keys, f"out={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_a_third_of_a_trained_models_layers_stay_in_bf16(job, vocab, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 6, "num_attention_heads": 2, "intermediate_size": 48}
    model = transformers.BertForPreTraining(transformers.BertConfig(vocab_size=601, **sizes))
    model.save_pretrained(shutil.copytree(vocab, tmp_path / "init"))
    afresh = [job[0], "model=tiny", "model.layers=6", "out=unused", "precision=fp8"]
    continued = [job[0], f"init={tmp_path}/init", "out=unused"]
    lines = [afresh, continued, [*continued, "precision=fp8"], [*continued, "precision=fp8", "bf16_layers=0"]]
    assert [ranks.plan_of(line).first_fp8_layer for line in lines] == [0, None, 2, 0]
