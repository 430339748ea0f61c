import hashlib
import multiprocessing
import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing.shards.cache import SUFFIX, BatchCache

SIZE = 4096


def content_of(number):
    return random.Random(number).randbytes(SIZE * (1 + number % 3))


def get(cache, number, on_fetch=lambda number: None):
    name, content = hashlib.sha256(bytes([number])).hexdigest(), content_of(number)
    assert cache.get(name, content.__eq__, lambda: on_fetch(number) or content) == content


def held(folder):
    return sum(path.stat().st_size for path in folder.glob(f"*{SUFFIX}"))


def in_processes(*works):
    processes = [multiprocessing.get_context("fork").Process(target=work) for work in works]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_the_bound_holds_after_every_write_of_several_processes(tmp_path):
    def work():
        def write_and_check(path, content):  # under the cache's lock, so that the sum is of one moment
            write(path, content)
            assert held(tmp_path) <= 20 * SIZE

        write, Path.write_bytes = Path.write_bytes, write_and_check
        cache = BatchCache(str(tmp_path), 20 * SIZE)
        for number in range(100):
            get(cache, number)

    assert in_processes(work, work, work) == [0, 0, 0]
    assert held(tmp_path) > 10 * SIZE


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    (tmp_path / "job.batch").write_bytes(bytes(100 * SIZE))
    cache, fetched = BatchCache(str(tmp_path), 8 * SIZE), []
    for number in range(0, 24, 3):
        get(cache, number)
    for path in tmp_path.glob(f"*{SUFFIX}"):
        os.utime(path, (1, 1))
    for number in (9, 24, 9, 24):
        get(cache, number, fetched.append)
    assert fetched == [24] and held(tmp_path) == 6 * SIZE
    BatchCache(str(tmp_path), 2 * SIZE)
    assert held(tmp_path) <= 2 * SIZE and (tmp_path / "job.batch").exists()


def test_of_many_that_want_a_file_at_once_one_fetches_it(tmp_path):
    fetched, together = [], threading.Barrier(6)

    def work(_):
        cache = BatchCache(str(tmp_path), 10**6)
        together.wait()
        get(cache, 1, lambda number: threading.Event().wait(0.05) or fetched.append(number))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert fetched == [1]


def test_a_process_that_is_killed_as_it_writes_misleads_and_blocks_nobody(tmp_path):
    def work():
        def write_half(path, content):
            write(path, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        write, Path.write_bytes = Path.write_bytes, write_half
        get(BatchCache(str(tmp_path), 10**6), 1)

    cache, fetched = BatchCache(str(tmp_path), 10**6), []
    assert in_processes(work) == [-signal.SIGKILL] and held(tmp_path) == SIZE
    get(cache, 1, fetched.append)
    get(cache, 1, fetched.append)
    assert fetched == [1]


def test_it_goes_on_if_its_folder_is_deleted_or_cannot_be_written(tmp_path, caplog):
    cache = BatchCache(str(folder := tmp_path / "cache"), 10**6)
    shutil.rmtree(folder)
    get(cache, 0)
    assert held(folder) == SIZE
    shutil.rmtree(folder)
    folder.touch()
    get(cache, 0)
    get(cache, 1)
    assert caplog.text.count("cannot write to the cache") == 1
    with pytest.raises(UserError, match=r"cannot be used .* Set cache.folder"):
        BatchCache(str(folder), 10**6)


def test_it_leaves_half_of_a_small_disk_free(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20 * SIZE - held(tmp_path)))
    cache = BatchCache(str(tmp_path), 10**9)
    for number in range(30):
        get(cache, number)
        assert 0 < held(tmp_path) <= 10 * SIZE
