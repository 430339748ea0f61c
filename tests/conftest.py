import gc
import json
import os
import shutil
import sys
import tempfile

import pytest
import torch

from benchmarks.quick_interpreter import enable_quick_interpreter
from bertforge.files.processes import collect_garbage_less_often
from support.commands import REPOSITORY, bertforge, execute, read_rows
from support.fork_service import python_by_fork

collect_garbage_less_often()
if not torch.cuda.is_available():
    enable_quick_interpreter()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # a client that lacks keys must not look for them there
    if "PRETEND_CUDA_BUILD" not in os.environ:  # the workers inherit it
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["PRETEND_CUDA_BUILD"] = folder.name


def pytest_collection_finish():
    gc.freeze()  # or every collection, such as those of tuning, would walk all that the tests have imported


def pytest_collection_modifyitems(items):
    """Files of slow tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not hasattr(item.module, "pytestmark"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if "fp8" in item.nodeid and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a missing part is a failure and not a reason to skip."""
    report = yield
    if report.skipped and os.environ.get("BERTFORGE_NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip here: {report.longrepr}"
    return report


@pytest.fixture
def save(tmp_path):
    def write(content, name="corpus"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def forked_python():
    with python_by_fork() as program:
        yield program


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Python's language reference, as JSON lines."""
    path = tmp_path_factory.mktemp("corpus") / "reference.jsonl"
    path.write_text(execute([sys.executable, REPOSITORY / "demo/python_reference.py"]).stdout)
    return path


@pytest.fixture(scope="session")
def vocab(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("vocab")
    bertforge("vocab", f"input={corpus}", f"out={out}", "size=601", "workers=1")
    return out


@pytest.fixture(scope="session")
def two_lengths(corpus, vocab, tmp_path_factory):
    out = tmp_path_factory.mktemp("shards")
    settings = ["seq_len=[32,96]", "dupe_factor=2", "validation_tokens=500", "short_rows=0.4", "workers=1"]
    bertforge("preprocess", f"input={corpus}", f"tokenizer={vocab}", f"out={out}", *settings)
    return out


@pytest.fixture(scope="session")
def shards(two_lengths):
    return two_lengths / "32"


@pytest.fixture(scope="session")
def short_validation(shards, tmp_path_factory):
    """`shards` with five validation rows. For many runs of a few steps, which would spend as long on the rest."""
    from bertforge.preprocessing.shards.format import ShardEntry, ShardSet, write_manifest, write_shard

    folder = shutil.copytree(shards, tmp_path_factory.mktemp("short") / "shards", ignore=lambda *_: ["validation"])
    (folder / "validation").mkdir()
    whole, manifest = ShardSet(shards), json.loads((shards / "manifest.json").read_text())
    rows = read_rows(shards, "validation")[:5]
    entries = {
        "train": [ShardEntry(**entry) for entry in manifest["train"]["shards"]],
        "validation": [write_shard(folder / "validation/first.arrow", rows.schema, [rows.to_pydict()])],
    }
    write_manifest(folder, whole.settings, whole.tokenizer, manifest["corpus"], entries)
    return folder


@pytest.fixture(scope="session")
def small_job(shards):
    """Arguments of a quick `pretrain`, with sizes that divide evenly among no number of ranks."""
    sizes = ["model.layers=2", "model.hidden=34", "model.heads=2", "model.intermediate=53", "model.max_positions=97"]
    machine = ["device=cpu", "peak_tflops=1"]  # measuring the peak takes seconds in 16 bits
    return [f"data={shards}", "model=tiny", *sizes, "steps=6", "batch_size=12", "log_every=1", *machine]


@pytest.fixture(scope="session")
def small_model(vocab, tmp_path_factory):
    """A random BERT, as `transformers` saves one."""
    import transformers

    folder = shutil.copytree(vocab, tmp_path_factory.mktemp("small") / "model")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=601, hidden_size=34, num_hidden_layers=2, num_attention_heads=2, intermediate_size=53,
        max_position_embeddings=97, initializer_range=0.1,
    )  # fmt: skip
    transformers.BertForPreTraining(config).save_pretrained(folder)
    return folder


def poisoned(allocate):
    def allocate_nan(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(float("nan")) if tensor.is_floating_point() else tensor

    return allocate_nan


@pytest.fixture
def device(monkeypatch):
    """A GPU if there is one. Otherwise the CPU, where the kernels run in the interpreter."""
    # Memory that a kernel fails to write then shows as NaN.
    for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))
    if torch.cuda.is_available():
        return torch.device("cuda")
    from support import interpreter

    interpreter.mend_bf16(monkeypatch)
    interpreter.mend_fp8(monkeypatch)
    interpreter.check_memory_use(monkeypatch)
    return torch.device("cpu")


@pytest.fixture(scope="module")
def s3():
    from support.s3_server import s3_server

    with s3_server() as server:
        yield server
