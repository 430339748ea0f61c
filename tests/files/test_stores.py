import io
import json
import multiprocessing
import os
import pickle
import random
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pytest

from bertforge.files import locks, outputs, stores
from bertforge.files.errors import StoreError, UserError
from bertforge.files.remote import clients, lease, ranges
from bertforge.files.remote import s3 as s3_store
from bertforge.files.remote.store import TRIES, Store
from support.s3_server import FAULTS

ODD_NAMES = ["a b", "a#b", "a?b=c", "a[1]", "a1", "a*", "a%20b", "a+b&c", "größe 文", "a::b", "a/b/c", "a?versionId=1"]


@pytest.fixture
def folder(s3):
    s3.requests.clear()
    s3.faults.clear()
    return stores.locate(f"{s3.bucket()}/some folder/", "out")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(ranges, "FIRST_BLOCK", 1 << 16)
    monkeypatch.setattr(ranges, "LARGEST_BLOCK", 1 << 18)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(s3_store, "PART_BYTES", 1000)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1000)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def use_every_function(folder, names):
    for name in names:
        stores.make_folder((folder / name).parent)
        stores.write_bytes(folder / name, name.encode())
    stores.write_bytes(folder / "empty", b"")
    seen = [stores.names_in(folder), stores.files_under(folder), stores.names_in(folder / "absent")]
    seen += [stores.read_bytes(folder / name) for name in [*names, "empty"]]
    seen += [stores.read_range(folder / "a b", *part) for part in ((1, 2), (0, 1), (1, 9), (3, 9), (2, 2))]
    seen += [stores.exists(folder / name) for name in ("a#b", "a", "absent")] + [stores.size_of(folder / "a b")]
    for read in (stores.read_bytes, stores.open_to_read, stores.size_of):
        with pytest.raises(FileNotFoundError):
            read(folder / "absent")
    stores.remove(folder / "a[1]", folder / "absent", folder / "a?b=c")
    stores.remove(folder / "a#b")
    stores.remove_tree(folder / "a")
    return [*seen, stores.files_under(folder)]


def test_a_failing_store_behaves_as_a_disk_does_whatever_the_names(s3, folder, tmp_path):
    with s3.failing(0.3, seed=1):
        assert use_every_function(folder, ODD_NAMES) == use_every_function(tmp_path, ODD_NAMES)
    assert set(s3.faults) == set(FAULTS)
    assert s3.contents(folder)["größe 文"] == "größe 文".encode()


def test_the_general_calls_that_serve_gs_behave_as_a_disk_does(tmp_path, monkeypatch):
    import fsspec

    general = Store(fsspec.filesystem("file", auto_mkdir=True))
    monkeypatch.setattr(clients, "_started", {})
    monkeypatch.setattr(clients, "_start", lambda url: general)
    names = [name for name in ODD_NAMES if "::" not in name]
    folder = stores.Url("gs", str(tmp_path / "bucket"))
    assert use_every_function(folder, names) == use_every_function(tmp_path / "disk", names)
    listed = general.stat(folder / "a b")
    with pytest.raises(StoreError, match="was replaced"):
        stores.read_bytes(stores.Url("gs", listed.path, listed.size, "an earlier version"))


def test_seeks_and_reads_give_the_objects_bytes_despite_faults(s3, folder, small_blocks):
    content, draws = noise(700_000), random.Random(1)
    s3.put(folder / "x", content)
    reference = io.BytesIO(content)
    with s3.failing(0.3, ("500", "503", "cut")), stores.open_to_read(folder / "x") as file:
        for _ in range(25):
            place = draws.choice([(draws.randrange(800_000), 0), (draws.randrange(99), 1), (-draws.randrange(999), 2)])
            count = draws.choice([0, 1, 5000, 300_000])
            assert file.seek(*place) == reference.seek(*place)
            assert (file.read(count), file.readline()) == (reference.read(count), reference.readline())
    assert s3.faults["cut"]


def test_a_long_read_takes_few_requests_of_bounded_size(s3, folder, small_blocks):
    s3.put(folder / "x", content := noise(1 << 20))
    with stores.open_to_read(folder / "x") as file:
        assert b"".join(iter(lambda: file.read(999), b"")) == content
    sizes = [(one.range[1] - one.range[0]) >> 16 for one in s3.requests if one.method == "GET"]
    assert sizes == [1, 2, 4, 4, 4, 1]


@pytest.mark.parametrize("new", [noise(300_000, 1), b"shorter", None], ids=["same size", "shorter", "deleted"])
def test_an_object_that_changes_while_it_is_read_is_an_error(s3, folder, small_blocks, new):
    s3.put(folder / "x", noise(300_000))
    with pytest.raises(StoreError, match="folder/x was replaced or deleted"), stores.open_to_read(folder / "x") as file:
        file.read(10)
        s3.put(folder / "x", new) if new else stores.remove(folder / "x")
        file.read()


def test_a_lasting_fault_names_the_url_even_if_a_parser_swallows_it(s3, folder):
    s3.put(folder / "x", "text")
    with (
        pytest.raises(StoreError, match=r"some folder/x: the store failed 10 times in a row \(HTTP 503 SlowDown\)"),
        stores.open_to_read(folder / "x") as file,
        s3.failing(kinds=["503"]),
        suppress(Exception),
    ):
        file.read()
    assert s3.faults == {"503": TRIES}


def test_a_store_that_does_not_answer_in_time_is_asked_again(s3, folder, monkeypatch):
    monkeypatch.setitem(s3_store.conf, "s3", {"config_kwargs": {"read_timeout": 0.2}})
    s3.put(folder / "x", "text")
    with s3.failing(when=lambda request: len(s3.requests) == 1 and time.sleep(0.5)):
        assert s3_store.S3Store().read(folder / "x") == b"text"
    assert len(s3.requests) > 1


def test_arrow_writes_in_parts_to_a_failing_store(s3, folder, small_parts, tmp_path):
    table = pa.table({"ids": range(1000)})
    with s3.failing(0.3, seed=2), stores.writing(folder / "x") as sink:
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        sink.close()
    assert pa.ipc.open_file(s3.contents(folder)["x"]).read_all() == table
    assert s3.faults and sum("partNumber" in one.query for one in s3.requests) > 8
    stores.download(folder / "x", tmp_path / "new/x")
    stores.upload(tmp_path / "new/x", folder / "y")
    assert s3.contents(folder)["y"] == s3.contents(folder)["x"]


def test_an_upload_whose_last_answer_is_lost_still_succeeds(s3, folder, small_parts):
    def is_first_completion(request):
        return request.method == "POST" and "uploadId" in request.query and not s3.faults

    with s3.failing(kinds=["lost"], when=is_first_completion):
        stores.write_bytes(folder / "x", noise(1500))
    assert s3.faults and s3.contents(folder) == {"x": noise(1500)}


def test_a_write_that_fails_leaves_nothing(s3, folder, small_parts):
    with pytest.raises(ZeroDivisionError), stores.writing(folder / "x") as file:
        file.write(noise(5000))
        raise ZeroDivisionError
    with s3.failing(kinds=["500"], when=lambda one: one.query.get("partNumber") == "2"), pytest.raises(StoreError):
        stores.write_bytes(folder / "x", noise(5000))
    assert s3.contents(folder) == {} and s3.unfinished_uploads(folder) == 0


def test_many_files_are_listed_and_removed_in_a_few_requests(s3, folder):
    for number in range(1100):
        s3.put(folder / f"{number % 3}/{number}", "x")
    s3.put(f"{folder}2/kept", "x")
    stores.remove_tree(folder)
    assert [one.method for one in s3.requests] == ["LIST", "LIST", "POST", "POST"]
    assert list(s3.contents(folder.parent)) == ["some folder2/kept"]


def test_a_store_that_takes_no_batches_has_files_removed_one_by_one(s3, folder):
    s3.put(folder / "x", "x"), s3.put(folder / "y", "y")
    with s3.failing(kinds=["501"], when=lambda request: request.method == "POST"):
        stores.remove_tree(folder)
    assert s3.faults and s3.contents(folder) == {}


def test_threads_and_forks_share_a_pickled_location_that_holds_no_credential(s3, folder):
    stores.write_bytes(folder / "parent", b"0")
    assert b"made" not in pickle.dumps(folder).lower()
    folder = pickle.loads(pickle.dumps(folder))
    child = multiprocessing.get_context("fork").Process(target=stores.write_bytes, args=(folder / "child", b"1"))
    child.start()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(stores.read_bytes, [folder / "parent"] * 8)) == {b"0"}
    child.join(60)
    assert stores.read_bytes(folder / "child") == b"1"


def test_a_refusal_is_not_retried_and_says_what_to_do(s3, folder, monkeypatch):
    for use in (stores.read_bytes, stores.open_to_read, stores.names_in, lambda url: stores.write_bytes(url, b"")):
        with pytest.raises(StoreError, match="there is no bucket absent"):
            use(stores.locate("s3://absent/x", "input"))
    with s3.failing(kinds=["403"]), pytest.raises(StoreError, match="folder/x: access is denied"):
        stores.exists(folder / "x")
    assert s3.faults == {"403": 2}  # the object, and then the listing
    with s3.failing(kinds=["403"], when=lambda request: request.method == "HEAD"):
        assert not stores.exists(folder / "x")
        s3.put(folder / "x", "text")
        with pytest.raises(StoreError, match="access is denied"):
            stores.exists(folder / "x")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StoreError, match=r"no S3 credentials were found\. Set AWS_ACCESS_KEY_ID"):
        stores.names_in(folder)


@pytest.mark.parametrize(("url", "module", "extra"), [("s3://b/x", "s3fs", "s3"), ("gs://b/x", "gcsfs", "gcs")])
def test_a_missing_extra_gives_the_install_command(monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"input={url} needs {module}.*pip install 'bertforge\[{extra}\]'"):
        stores.locate(url, "input")


def test_out_in_a_store_must_be_an_empty_folder(s3, folder):
    s3.put(folder / ".hidden", "x"), s3.put(f"{folder}/", "")
    outputs.require_empty(folder)
    s3.put(folder / "train/x", "x")
    with pytest.raises(UserError, match="already holds other files, such as train"):
        outputs.require_empty(folder)
    with pytest.raises(UserError, match="is a file"):
        outputs.require_empty(folder / "train/x")


def lease_from_elsewhere(s3, folder, **changes):
    holder = {"token": "t", "machine": "other", "host": "other", "pid": 7, "renewed": time.time(), **changes}
    s3.put(folder / locks.LEASE, json.dumps(holder))


@pytest.mark.parametrize("has_conditions", [True, False])
def test_a_lease_keeps_a_second_job_out_until_it_ends(s3, folder, has_conditions):
    with s3.failing(kinds=["501"], when=lambda one: not has_conditions and "If-None-Match" in one.headers):
        with locks.exclusive(folder) as check:
            taken = rf"another job \(process {os.getpid()} on {socket.gethostname()}\) is writing to out=s3://"
            with pytest.raises(UserError, match=taken), locks.exclusive(folder):
                pass
            check()
        assert s3.contents(folder) == {}


def test_of_two_jobs_that_find_no_lease_the_slower_is_refused(s3, folder):
    def let_a_rival_in(request):
        if request.method == "PUT":
            lease_from_elsewhere(s3, folder)

    with s3.failing(when=let_a_rival_in), pytest.raises(UserError, match="7 on other"), locks.exclusive(folder):
        pass


def _die_holding(folder):
    with locks.exclusive(folder):
        os._exit(0)


def test_a_dead_jobs_lease_is_taken_at_once_on_its_machine(s3, folder, caplog):
    child = multiprocessing.get_context("fork").Process(target=_die_holding, args=(folder,))
    child.start()
    child.join(60)
    assert json.loads(s3.contents(folder)[locks.LEASE])["pid"] == child.pid
    with locks.exclusive(folder):
        assert sum(one.method == "GET" for one in s3.requests) < 8  # it did not watch the lease


def test_a_lease_from_another_machine_is_taken_only_if_it_goes_unrenewed(s3, folder, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    lease_from_elsewhere(s3, folder)
    renewing = s3.failing(when=lambda request: lease_from_elsewhere(s3, folder))
    with renewing, pytest.raises(UserError, match="7 on other"), locks.exclusive(folder):
        pass
    with locks.exclusive(folder) as check:
        first, deadline = s3.contents(folder), time.monotonic() + 60
        while s3.contents(folder) == first:
            assert time.monotonic() < deadline, "the lease is not renewed"
            time.sleep(0.05)
        lease_from_elsewhere(s3, folder)
        with pytest.raises(UserError, match="7 on other"):
            check()
    assert json.loads(s3.contents(folder)[locks.LEASE])["pid"] == 7
