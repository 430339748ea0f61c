import re

import pytest
import torch

from support.commands import bertforge

pytestmark = pytest.mark.slow


def test_doctor_reports_versions_devices_kernels_tuning_a_missing_compiler_and_bandwidth(small_job, tmp_path):
    printed = bertforge("doctor", "nproc=2", "device=cpu", PATH=tmp_path, CC=None, XDG_CACHE_HOME=tmp_path).stdout
    assert f"torch {torch.__version__}" in printed and "rank 1, " in printed
    assert printed.count("agrees with its reference") == 9
    assert "no gcc or clang on PATH" in printed and "no problem found" in printed  # a CPU needs no compiler
    assert re.search(r"attention +\* torch +[\d.]+ ms", printed) and re.search(r"implies [1-9][\d,]* tokens/s", printed)
    assert float(re.search(r"([\d.]+) GB/s", printed)[1]) > 0

    dry_run = ["pretrain", *small_job, f"out={tmp_path}/run", "dry_run=true", "gpu=doctor"]
    printed = bertforge(*dry_run, XDG_CACHE_HOME=tmp_path).stdout
    assert (
        "speed: measured by `doctor` on CPU" in printed and "cost on 2 GPUs" in printed and "measured links" in printed
    )


def test_doctor_compares_fp8_with_bf16_when_asked(tmp_path):
    printed = bertforge("doctor", "precision=fp8", "tune=false", "device=cpu", XDG_CACHE_HOME=tmp_path).stdout
    assert "casts to FP8: agrees with its reference to 0.0e+00" in printed and "layers in FP8: agrees" in printed
    assert re.search(r"layers in FP8 run at [\d.]+ times bf16's speed", printed) and "no problem found" in printed


def test_doctor_checks_and_times_modernberts_kernels_when_asked(tmp_path):
    printed = bertforge("doctor", "family=modernbert", "device=cpu", XDG_CACHE_HOME=tmp_path).stdout
    assert printed.count("agrees with its reference") == 10 and "no problem found" in printed
    for operation in ("local attention", "rotary attention", "residual LayerNorm", "GeGLU"):
        assert re.search(rf"{operation} +\* torch +[\d.]+ ms", printed)
    assert "fused LayerNorm" not in printed and re.search(r"implies [1-9][\d,]* tokens/s", printed)
    assert not list(tmp_path.rglob("*.json")), "it replaced the speed that the dry run takes for BERT's"
