import pytest

from bertforge.files import stores
from bertforge.files.errors import StoreError, UserError
from bertforge.files.finding import find_files
from support.hub_server import hub_server

ROOT = "hf://datasets/owner/name"
FILES = {".gitattributes": b"*", "README.md": b"About.", "test/0.txt": b"Held out.", "train/a b#?%é.txt": b"Odd."}
FILES |= {f"train/{number}.txt": b"Text number %d." % number for number in range(5)}


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("BERTFORGE_RETRY_SECONDS", "0.05")
    with hub_server() as started:
        started.push(FILES)
        yield started


def found(given):
    return {str(file).removeprefix(ROOT): stores.read_bytes(file) for file in find_files("input", [ROOT + given])[0]}


def test_a_data_set_is_named_whole_or_by_a_folder_glob_file_or_revision(hub):
    assert found("") == {f"/{name}": content for name, content in FILES.items() if name.endswith(".txt")}
    assert found("/test/") == found("/test/0.txt") == found("/te*/*.txt") == {"/test/0.txt": b"Held out."}
    for branch, spelt in (("v2", "v2"), ("refs/convert/parquet", "refs/convert/parquet"), ("a/b", "a%2Fb")):
        hub.push({"new/1.txt": branch.encode()}, branch)
        assert found(f"@{spelt}") == found(f"@{spelt}/new/*") == {f"@{spelt}/new/1.txt": branch.encode()}


def test_a_push_changes_neither_what_a_job_reads_nor_the_versions_of_other_files(hub):
    before, _ = find_files("input", [f"{ROOT}/train"])
    hub.push(FILES | {"train/0.txt": b"Other words."})
    hub.statuses = [503, 429]
    with stores.open_to_read(before[0]) as file:
        assert (file.seek(5), file.read()) == (5, b"number 0.")
    assert not hub.statuses
    after, _ = find_files("input", [f"{ROOT}/train"])
    assert [old.version == new.version for old, new in zip(before, after, strict=True)] == [False] + [True] * 5


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("other", "unknown or private"),
        ("gated/x.txt", "is gated"),
        ("name@v9", "no such revision"),
        ("name/absent", "no such file or folder"),
    ],
)
def test_what_the_hub_refuses_is_explained(hub, given, cause):
    with pytest.raises(UserError, match=cause):
        find_files("input", [f"hf://datasets/owner/{given}"])


def test_a_hub_that_stays_down_is_not_taken_for_a_missing_file(hub):
    hub.statuses = [500] * 10
    with pytest.raises(StoreError, match=r"failed 10 times in a row \(HTTP 500\)"):
        stores.exists(stores.locate(f"{ROOT}/test/0.txt", "input"))
