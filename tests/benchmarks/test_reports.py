import json
import re
import sys

import pytest

from benchmarks import kernel_report
from support.commands import REPOSITORY, execute
from support.forking import Forked

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("options", "cards"), [(["--quick"], 2), pytest.param([], 4, marks=pytest.mark.large)])
def test_the_kernels_compile_within_their_limits(options, cards):
    printed = execute([sys.executable, "-m", "benchmarks.kernel_report", *options], cwd=REPOSITORY).stdout
    _, *tables = printed.split("\nsm_")
    assert len(tables) == cards
    for operation in ("layer_norm", "gelu", "cross_entropy", "add_norm", "geglu"):
        assert all(f"{operation}_backward" in table for table in tables)
    for kernel in ("attention_backward_keys ", "attention_backward_keys_local", "rotary_turn"):
        assert all(kernel in table for table in tables)
    assert "all within limits" in printed
    for kernel in ("fp8_cast", "fp8_transpose", "layer_norm_backward_fp8", "gelu_forward_fp8", "attention_forward_fp8"):
        assert all((kernel in table) != table.startswith("80") for table in tables)
    assert len(re.findall(r"Large +length \d+ +moved \+0\.[3-5]", printed)) == 2, "FP8's bytes are counted"
    # The count of attention does see work and memory that are quadratic.
    short, long = re.findall(r"global PyTorch .* (\d+) FLOPs +(\d+) bytes", printed.replace(",", ""))
    assert int(long[0]) == 8 * int(short[0]) and int(long[1]) > 4 * int(short[1])
    # The counter does see waits and copies where there are some.
    peer = re.search(r"DeepSpeed's step .* ([\d.]+) bytes of accumulation; update: (\d+) read-backs", printed)
    assert float(peer[1]) >= 26 and int(peer[2]) > 1


@pytest.mark.large
@pytest.mark.parametrize(("family", "count"), [("bert", 12), ("modernbert", 20)])
def test_the_kernels_compile_in_fp16_and_fp32_too(family, count):
    variants = [f"{family},128,2,{dtype}" for dtype in ("float16", "float32")]
    command = [sys.executable, "-m", "benchmarks.compiling", "80,90", *variants]
    kernels = list(map(json.loads, execute(command, cwd=REPOSITORY).stdout.splitlines()))
    assert len({(one["capability"], one["variant"], one["kernel"]) for one in kernels}) == 2 * 2 * count
    assert all(one["shared"] <= 99 * 1024 for one in kernels)
    assert not any(one["mma"] for one in kernels if one["variant"].endswith("32")), "fp32 was rounded to TF32"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"spilled": 8}, "spills"),
        ({"shared": 10**6}, "shared"),
        ({"mma": "HMMA"}, "HGMMA"),
        ({"loop": 201}, "2.01"),
        ({"serialized": True}, "serialized"),
        ({"serialized": True, "variant": "candidates"}, "serialized"),
        ({"kernel": "gelu_forward", "per_element": 26.1}, "26.1 instructions"),
        ({"kernel": "geglu_forward", "narrow": 24}, "24 loads and stores"),
        ({"fp8_casts": ["cvt.rz.satfinite.e4m3x2.f32"]}, "does not round to the nearest"),
    ],
)
def test_the_report_fails_past_a_limit(change, complaint):
    plain = {"variant": "v", "kernel": "attention_forward", "dropout": False, "loop": 100, "mma": "HGMMA"}
    plain |= {"spilled": 0, "shared": 0, "async_loads": 4, "serialized": False, "fp8_casts": []}
    (problem,) = kernel_report.broken_limits(90, [plain, plain | {"dropout": True} | change])
    assert complaint in problem


@pytest.mark.parametrize(
    ("optimizer", "change", "complaint"),
    [
        ("adamw", {"micro_step_waits": ["synchronize"]}, "waits for the device"),
        ("lamb", {"update_waits": ["item", "item"]}, "more than one read-back"),
        ("muon", {"accumulation_bytes": 10.1}, "10.1 bytes"),
        ("lamb", {"update_bytes": 60.1}, "60.1 bytes"),
        ("muon", {"update_products": 61}, "61 products"),
        ("muon", {"product_types": ["torch.float32"]}, "float32"),
    ],
)
def test_the_report_fails_past_a_limit_of_the_step(optimizer, change, complaint):
    sound = {"micro_step_waits": [], "update_waits": ["item"], "accumulation_bytes": 10, "update_bytes": 60}
    sound |= {"update_products": 60, "product_types": ["torch.bfloat16"]}
    counts = dict.fromkeys(("lamb", "adamw", "muon", "lamb, in FP8"), sound) | {optimizer: sound | change}
    (problem,) = kernel_report.broken_step_limits(counts)
    assert complaint in problem


@pytest.mark.parametrize("unit", ["flops", "bytes"])
def test_the_report_fails_if_local_attention_grows_faster_than_the_row(unit):
    short = {"flops": 100, "bytes": 100}
    counts = {name: {"1024": short, "8192": short | {unit: 106}} for name in ("local", "global")}
    (problem,) = kernel_report.broken_window_limits(counts)
    assert f"1.06 times the {unit}" in problem


@pytest.mark.parametrize("change", [{"moved_mb": 2.6}, {"saved_mb": 1.0}])
def test_the_report_fails_past_a_models_bytes_a_token(change):
    sound = {"moved_mb": 2.0, "saved_mb": 0.8}
    traffic = {"BERT-Large": {"128": sound}, "ModernBERT-Large": {"1024": sound | change}}
    (problem,) = kernel_report.broken_traffic_limits(traffic)
    assert problem.startswith("ModernBERT-Large at length 1024")


def test_the_report_fails_if_fp8_adds_too_many_bytes():
    (problem,) = kernel_report.broken_fp8_limits({"BERT-Large": {"128": {"moved_mb": 0.6}, "512": {"moved_mb": 0.61}}})
    assert "length 512: FP8 adds 0.61 MB" in problem


def test_the_cpu_benchmark_gives_the_ratio_of_the_two_rates_that_it_prints(two_lengths):
    command = [sys.executable, "-m", "benchmarks.cpu_speed", two_lengths / "96", "--only=tiny", "--batch-size=2"]
    printed = execute([*command, "--rounds=1"], cwd=REPOSITORY, start=Forked).stdout.replace(",", "")
    found = re.fullmatch(r"model=tiny: (\d+) tokens/s transformers (\d+): ([\d.]+) times the median of \3\n", printed)
    ours, peer, ratio = map(float, found.groups())
    assert ours > 0 and peer > 0 and ratio == pytest.approx(ours / peer, abs=0.02)
