import json
import statistics
import sys
import time
from xml.etree import ElementTree

import pytest

from benchmarks import gpu_check, gpu_learning, gpu_packages, gpu_summary, kernel_speed
from support import ranks
from support.commands import REPOSITORY, execute, read_metrics

pytestmark = pytest.mark.slow


def test_parts_run_one_after_another_add_up_to_the_whole_at_toy_size(forked_python, monkeypatch, capsys, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--toy", f"--out={tmp_path}"]
    with monkeypatch.context() as patch:  # all parts start in one way, so a fresh interpreter for the last will do
        patch.setattr(sys, "executable", str(forked_python))
        code, printed = run_here(patch, capsys, *command[3:], *(f"--only={name}" for name in list(gpu_check.PARTS)[1:]))
    assert not code, printed
    printed = execute([*command, "--only=pretrain"], cwd=REPOSITORY).stdout
    results = json.loads((tmp_path / "gpu-check.json").read_text())["results"]
    assert list(results) == list(gpu_check.PARTS) and results["tests"]["passed"] and gpu_check.BUDGET_SECONDS == 520
    assert (
        "\n\nHEADLINE pretrain at 16" in printed and "HEADLINE pretrain at 32" in printed and "a save stops" in printed
    )
    assert len(results["pretrain"]["profile of a step at 32"]["top"]) == 30
    assert len(read_metrics(tmp_path / "pretrain")) == 6 and (tmp_path / "pretrain/tuning.json").exists()
    assert not list(tmp_path.rglob("*.safetensors"))
    assert "FP8 pretrain at 16: " in printed and "times the headline" in printed and "learning, FP8: " in printed
    assert "fp8_saturated" in read_metrics(tmp_path / "fp8")[-1] and results["products"]["tflops in FP8"] > 0
    assert len(results["learning"]["runs"]) == 5 and sum("TFLOP/s, " in title for title in results["products"]) == 12
    for title, rivals in (results["kernels"] | results["micro-step"]).items():
        if isinstance(rivals, dict):  # flash and cudnn exist only on a GPU
            assert all(own.get("ms") for name, own in rivals.items() if name not in ("flash", "cudnn")), title
    assert "transformers compiled" in "".join(ElementTree.parse(tmp_path / "gpu-check.svg").getroot().itertext())


def test_modernbert_has_its_own_headline_and_kernels(forked_python, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "executable", str(forked_python))
    parts = [f"--only={name}" for name in ("pretrain", "micro-step", "kernels")]
    code, printed = run_here(monkeypatch, capsys, "--toy", "--family=modernbert", *parts, f"--out={tmp_path}")
    assert not code and "HEADLINE pretrain at 32" in printed and "GeGLU: " in printed, printed
    assert "gated_expand" in (tmp_path / "pretrain/tuning.json").read_text()
    results = json.loads((tmp_path / "gpu-check.json").read_text())["results"]
    assert results["kernels"]["local attention at 32"]["bertforge"]["ms"] > 0
    assert all(rival.get("ms") for rival in results["micro-step"]["micro-step at 32"].values())


def run_here(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["gpu_check", *arguments])
    return gpu_check.main(), capsys.readouterr().out


def test_a_headline_that_cannot_run_fails_and_says_what_to_copy(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(gpu_packages, "WHEELS", tmp_path)  # which holds none
    monkeypatch.setitem(gpu_packages._BINARY, "absent-package", "absent_module")
    code, printed = run_here(monkeypatch, capsys, "--toy", "--only=pretrain", f"--out={tmp_path}")
    assert (
        code and "FAILED pretrain: this Python lacks absent-package" in printed and "copy build/gpu-wheels" in printed
    )


def test_a_part_that_runs_out_of_time_keeps_the_figures_that_it_had(monkeypatch, capsys, tmp_path):
    def wait_for_a_figure(process, seconds=None, wait=gpu_check.subprocess.Popen.wait):
        if seconds is None:
            return wait(process)
        figures = tmp_path / "micro-step/figures.json"
        while process.poll() is None and not (figures.exists() and "bertforge" in figures.read_text()):
            time.sleep(0.01)
        raise gpu_check.subprocess.TimeoutExpired("", seconds)

    monkeypatch.setattr(gpu_check.subprocess.Popen, "wait", wait_for_a_figure)
    code, printed = run_here(monkeypatch, capsys, "--toy", "--only=micro-step", f"--out={tmp_path}")
    results = json.loads((tmp_path / "gpu-check.json").read_text())["results"]
    assert code and "run it alone with --only=micro-step" in printed
    assert results["micro-step"]["micro-step at 16"]["bertforge"]["ms"] > 0


def test_the_ratio_is_to_the_best_peer_that_used_the_gpu_and_our_own_failure_is_not_hidden():
    planning = kernel_speed.without_a_false_win({"ms": 42, "host_ms": 41})
    step = {"bertforge": {"ms": 10}, "transformers eager": {"ms": 20}, "transformers compiled": {"ms": 15}}
    kernels = {"attention on full rows at 128": {"bertforge": {"ms": 1}, "cudnn": planning}}
    kernels |= {"LayerNorm": {"bertforge": {"error": "x"}, "compiled": {"ms": 1}}}
    ratio, no_peer, failure = gpu_summary.summary({"micro-step": {"micro-step at 128": step}, "kernels": kernels})
    assert "1.50 times" in ratio and "no peer ran" in no_peer and failure.startswith("FAILED")
    assert gpu_summary.summary({"pretrain": {}}) == ["FAILED pretrain: there is no headline"]


def test_the_topic_shards_can_be_learned_only_from_context(tmp_path):
    gpu_learning.write_topic_shards(tmp_path / "data")
    sizes = [f"steps={gpu_learning.STEPS}", f"batch_size={gpu_learning.BATCH_SIZE}", "log_every=1"]
    job = [
        f"data={tmp_path}/data",
        "model=tiny",
        "model.hidden=64",
        "model.intermediate=64",
        *sizes,
        "optimizer.lr=6e-3",
        "wandb.mode=disabled",
    ]
    ranks.on_ranks(1, ranks.with_and_without_context, job, tmp_path)
    sound, blind = (
        statistics.fmean(row["mlm_loss"] for row in read_metrics(tmp_path / name)[-10:]) for name in ("with", "without")
    )
    assert gpu_learning.problem_of(sound, sound) is None and "context" in gpu_learning.problem_of(blind, blind)


@pytest.mark.parametrize("loss", [1.7, float("nan")])
def test_a_run_that_parts_from_fp32_fails(loss):
    assert gpu_learning.problem_of(loss, 1.5)
