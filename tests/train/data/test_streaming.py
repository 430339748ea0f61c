"""Shards on an S3 server on loopback, against the same shards on a disk."""

import dataclasses
import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.config import compose_settings
from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.preprocessing.commands import inspect
from bertforge.preprocessing.settings import InspectSettings
from bertforge.preprocessing.shards.cache import SUFFIX, BatchCache
from bertforge.preprocessing.shards.format import ShardSet, open_shard_sets, write_manifest, write_shard
from bertforge.preprocessing.shards.remote import THREAD_NAME
from bertforge.tasks.commands.evaluate_mlm import evaluate_mlm
from bertforge.train.commands.dry_run import describe_run
from bertforge.train.data.streaming import StoreFault
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.run_folder import RunFolder
from support.commands import bertforge, contents, error_of, model_of, read_metrics, read_rows
from support.ranks import plan_of
from support.s3_server import s3_server

ALONE = Ranks(0, 1, 1, torch.device("cpu"))
BATCH_ROWS = 16


@pytest.fixture(scope="module")
def local(shards, tmp_path_factory):
    """Four shards of 200 rows, in record batches so small that a few steps need many."""
    folder, whole, rows = tmp_path_factory.mktemp("small-batches"), ShardSet(shards), read_rows(shards)
    shutil.copytree(shards / "tokenizer", folder / "tokenizer")
    entries = {"train": [], "validation": []}
    for number, split in enumerate(["train"] * 4 + ["validation"]):
        (folder / split).mkdir(exist_ok=True)
        batches = rows.slice(200 * number, 200 if split == "train" else 20).to_batches(BATCH_ROWS)
        columns = [batch.to_pydict() for batch in batches]
        entries[split].append(write_shard(folder / f"{split}/{number}.arrow", rows.schema, columns))
    write_manifest(folder, whole.settings, whole.tokenizer, whole.manifest["corpus"], entries)
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"batch_rows": BATCH_ROWS}))
    return folder


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server
        finish_fetching()  # none may go on once the environment no longer names this server


@pytest.fixture
def url(s3, local):
    return s3.upload(local, f"{s3.bucket()}/shards")


def is_of_shard(request):
    return request.url.endswith(".arrow")


def fetches(s3, url):
    """How often each record batch was asked for."""
    return Counter((one.url, one.range) for one in s3.requests if one.url.startswith(f"{url}/") and is_of_shard(one))


def phase_of(job, data, cache=None, bound=10**9):
    phase = plan_of([*job, f"data={data}", "out=unused", "mask_rate=0.3", "mask_rate_end=0.1"]).phases[0]
    if cache:
        shards = phase.objective.shards
        shards.train.cache = shards.validation.cache = BatchCache(str(cache), bound)
    return phase


def read(phase, ranks=ALONE, step=0):
    batches = phase.batches(step, step * phase.batch_size, ranks, 100)
    return [(one.micro_batches, one.counts, one.row_lengths.tolist()) for one in batches]


def finish_fetching():
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join(60)


def test_batches_are_the_disks_through_faults_and_a_damaged_cache(s3, url, local, small_job, tmp_path):
    job = [*small_job, "steps=12"]
    phase, expected = phase_of(job, url, tmp_path), read(phase_of(job, local))
    with s3.failing(0.3):
        assert read(phase) == expected
    assert s3.faults.total() > 3

    finish_fetching()
    validation = (local / "validation/4.arrow").read_bytes()
    first, second, *_ = (path for path in tmp_path.glob(f"*{SUFFIX}") if path.read_bytes() not in validation)
    first.write_bytes(first.read_bytes()[:-1])
    second.write_bytes(second.read_bytes()[::-1])
    phase = phase_of(job, url, tmp_path)
    s3.requests.clear()
    assert read(phase, step=5) == expected[5:] and read(phase) == expected
    assert sum(count for (name, _), count in fetches(s3, url).items() if "/train/" in name) == 2


@pytest.mark.parametrize("later", ["step", "validation"])
def test_later_rows_are_fetched_while_the_first_step_is_under_way(later, s3, url, small_job, tmp_path):
    phase, was_asked = phase_of([*small_job, "batch_size=24"], url, tmp_path), threading.Event()
    entry = phase.objective.shards.validation.entries[0]
    wanted = place_of(phase, step=6) if later == "step" else (entry.file, entry.batches[-1][1])
    watching = s3.failing(when=lambda request: is_for(request, wanted) and was_asked.set())
    with watching, closing(phase.batches(0, 0, ALONE, 100)) as batches:
        next(batches)
        assert was_asked.wait(60)


def place_of(phase, step):
    """(shard, offset) of a record batch that the step is the first to need."""
    split, size = phase.objective.shards.train, phase.batch_size
    before, own = (set(split.batches_of(phase.objective.rows_from(0, steps * size))) for steps in (step - 1, step))
    return [(entry.file, batch[1]) for entry in split.entries for batch in entry.batches][max(own - before)]


def is_for(request, place):
    return request.url.endswith(place[0]) and request.range[0] == place[1]


@dataclasses.dataclass
class ThreadRanks(Ranks):
    """Each stands for a node."""

    def all_reduce(self, tensor):
        tensors, barrier = self.store
        tensors[self.rank] = tensor
        barrier.wait(60)
        total = sum(tensors.values())
        barrier.wait(60)
        return total


def test_a_node_fetches_little_more_than_its_own_rows_and_each_once(s3, url, local, small_job, tmp_path):
    job, meeting = [*small_job, "steps=1", "batch_size=500"], ({}, threading.Barrier(6))
    nodes = [ThreadRanks(rank, 6, 1, ALONE.device, meeting) for rank in range(6)]
    phases = [phase_of(job, url, tmp_path / str(rank)) for rank in range(6)]
    s3.requests.clear()
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, phases, nodes)) == [read(phase_of(job, local), node) for node in nodes]
    finish_fetching()
    cached = [len(list(folder.glob(f"*{SUFFIX}"))) for folder in tmp_path.iterdir()]
    assert max(cached) < 0.5 * len(fetches(s3, url))  # a sixth of the rows, and blocks straddle record batches
    assert fetches(s3, url).total() == sum(cached)


@pytest.mark.parametrize("bound", [1, 9000, 70_000])
def test_a_small_cache_stays_within_its_bound_and_gives_the_same_batches(
    bound, url, local, small_job, tmp_path, caplog
):
    job = [*small_job, "steps=16"]
    phase = phase_of(job, url, tmp_path, bound)
    assert read(phase) == read(phase_of(job, local))
    finish_fetching()
    assert sum(len(content) for name, content in contents(tmp_path).items() if name.endswith(SUFFIX)) <= bound
    assert caplog.text.count("too little to fetch ahead") == (bound < 70_000)


@pytest.mark.parametrize("change", ["reversed", "shortened", "deleted"])
def test_shards_that_change_during_a_run_are_an_error(change, s3, url, local, small_job, tmp_path):

    phase = phase_of(small_job, url, tmp_path)
    name = place_of(phase, step=3)[0]
    if change == "deleted":
        stores.remove(stores.locate(f"{url}/{name}", "data"))
    else:
        s3.put(f"{url}/{name}", (local / name).read_bytes()[::-1] if change == "reversed" else b"short")
    with pytest.raises(StoreFault, match=f"{url}/{name}: the (shard does not match|manifest lists this shard)"):
        read(phase)
    with pytest.raises(UserError, match=f"{url}/{name}"):
        inspect.statistics(open_shard_sets(url)[0])


def test_a_store_that_never_answers_is_an_error(s3, url, small_job, tmp_path):
    phase, is_over = phase_of(small_job, url, tmp_path), threading.Event()
    phase.objective.shards.train.patience = 0.05
    with s3.failing(when=lambda request: not is_over.wait(60)):
        with pytest.raises(StoreFault, match=rf"{url}/train/\d.arrow: the store has sent no rows for 0.05 s"):
            read(phase)
        is_over.set()


def test_a_dry_run_reads_little_and_writes_nothing(s3, url, local, small_job, tmp_path):
    job = [*small_job, f"out={tmp_path}/run", f"cache.folder={tmp_path}/cache", "dry_run=true"]
    plan = plan_of([*job, f"data={url}"])
    assert fetches(s3, url).total() == 2 and plan.identity() == plan_of([*job, f"data={local}"]).identity()
    assert f"cache: up to 10 GB on each node, in {tmp_path}/cache" in describe_run(plan, RunFolder(f"{tmp_path}/run"))
    assert not list(tmp_path.iterdir())


def test_lengths_are_found_in_a_store_and_one_without_a_manifest_is_unfinished(s3, local):
    url = s3.bucket()
    for length in (128, 32):
        s3.upload(local, f"{url}/{length}")
    s3.upload(local / "train", f"{url}/512/train")
    assert [str(one.folder) for one in open_shard_sets(f"{url}/")] == [f"{url}/32", f"{url}/128"]
    for name, cause in (("512", "has no manifest.json"), ("64", "does not exist")):
        with pytest.raises(UserError, match=f"data={url}/{name} {cause}"):
            open_shard_sets(f"{url}/{name}")


def test_inspect_samples_a_store(s3, url, local, capsys):
    inspect.run(InspectSettings(url, sample_mb=0.01, json=True))
    sampled = json.loads(capsys.readouterr().out)["train"]
    assert 0 < sampled["sampled_rows"] < 100 and sampled["rows"] == 800 and fetches(s3, url).total() < 10
    assert inspect.statistics(*open_shard_sets(url)) == inspect.statistics(ShardSet(local))


def test_evaluate_fetches_only_the_rows_that_it_scores(s3, url, local, small_model):
    def scores(data):
        words = ["task=mlm", f"init={small_model}", f"data={data}", "device=cpu"]
        return evaluate_mlm(compose_settings("evaluate", parse_arguments(words)))

    assert scores(url) == scores(local)
    assert {name for name, _ in fetches(s3, url)} == {f"{url}/validation/4.arrow"}


@pytest.mark.slow
def test_two_ranks_save_when_the_store_fails_and_end_as_on_a_disk(s3, url, local, small_job, tmp_path):
    job = [*small_job, "nproc=2", "batch_size=24", "wandb.mode=disabled", "checkpoint.every=0"]
    bertforge("pretrain", *job, f"data={local}", f"out={tmp_path}/disk")

    run, lost = tmp_path / "bucket", place_of(phase_of(job, local), step=4)
    with s3.failing(kinds=["503"], when=lambda request: is_for(request, lost)):
        error = error_of("pretrain", *job, f"data={url}", f"cache.folder={tmp_path}/cache", f"out={run}")
    assert f"{url}/{lost[0]}: the store failed" in error and "Step 2 is saved" in error
    secrets = [s3.variables[name].encode() for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    assert not any(secret in content for secret in secrets for content in contents(run).values())

    # From the stored config, which has the URL, in another folder and with another cache.
    with s3.failing(0.1):
        stderr = bertforge("pretrain", f"out={run}", "cache.folder=other", "cache.gb=0.5", cwd=tmp_path).stderr
    assert f"0.5 GB of {url} in other" in stderr and "waiting for data" in stderr
    assert model_of(run) == model_of(tmp_path / "disk")
    losses = ([row["loss"] for row in read_metrics(one)] for one in (run, tmp_path / "disk"))
    assert next(losses) == next(losses)
