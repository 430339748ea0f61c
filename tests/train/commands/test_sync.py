"""A run's id and name in W&B: in offline files, and with the real client on a server on loopback."""

import base64
import gzip
import json

import pytest

from bertforge.train.run_folder import RunFolder
from support import wandb_files
from support.commands import bertforge, error_of
from support.ranks import plan_of
from support.servers import serving

pytestmark = pytest.mark.slow

KEY = "local-" + "0" * 40


@pytest.fixture
def run(small_job, tmp_path, monkeypatch):
    """As a job leaves it that was started with W&B's variables."""
    folder = RunFolder(str(tmp_path / "run"))
    folder.path.mkdir()
    with monkeypatch.context() as patch:
        for name, value in {"WANDB_RUN_ID": "first", "WANDB_NAME": "my run", "WANDB_PROJECT": "ours"}.items():
            patch.setenv(name, value)
        assert folder.start(plan_of([*small_job, "out=x"]), 0, []) == "first"
    folder.metrics.append({"step": 1, "loss": 7.0})
    return folder


def test_a_run_keeps_its_id_until_a_key_gives_it_another(run, small_job, monkeypatch):
    assert run.start(plan_of([*small_job, "out=x"]), 0, []) == "first"
    monkeypatch.setenv("WANDB_RUN_ID", "second")
    assert run.start(plan_of([*small_job, "out=x", "wandb.id=third"]), 0, []) == run.read_record()[0] == "third"


def test_sync_goes_where_the_variables_of_the_training_job_said(run):
    bertforge("sync", run.path, "wandb.mode=offline")
    (file,) = run.path.glob("wandb/offline-run-*/*.wandb")
    told = next(record.run for record in wandb_files.read_records(file) if record.HasField("run"))
    assert (told.run_id, told.display_name, told.project) == ("first", "my run", "ours")


class Server:
    """As much of W&B's as takes a run. The run "first" has been deleted on it."""

    def __init__(self):
        self.keys, self.streamed = set(), {}

    def answer(self, request, body):
        body = gzip.decompress(body) if request.headers.get("Content-Encoding") == "gzip" else body
        data = {}
        if request.path.endswith("/file_stream"):
            lines = json.loads(body).get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.streamed.setdefault(request.path.split("/")[-2], []).extend(map(json.loads, lines))
        elif request.path == "/graphql":
            self.keys.add(base64.b64decode(request.headers["Authorization"].split()[1]).decode())
            data = {"viewer": {"id": "me", "entity": "lab", "flags": "{}"}, "createRunFiles": {"files": []}}
            if b"upsertBucket" in body:
                name = json.loads(body)["variables"].get("name")
                if name == "first":
                    refusal = {"errors": [{"message": "run first was previously created and deleted"}]}
                    return 410, {}, json.dumps(refusal).encode()
                project = {"id": "p", "name": "ours", "entity": {"id": "e", "name": "lab"}}
                data = {"upsertBucket": {"bucket": {"id": "b", "name": name, "project": project}}}
        return 200, {"Content-Type": "application/json"}, json.dumps({"data": data}).encode()


def test_a_deleted_run_syncs_under_a_new_id_to_a_server_whose_login_has_a_port(run, tmp_path):
    server = Server()
    with serving(server.answer) as address:
        (tmp_path / "netrc").write_text(f"machine {address} login user password {KEY}\n")
        login = {"WANDB_BASE_URL": f"http://{address}", "NETRC": tmp_path / "netrc", "WANDB_API_KEY": None}
        login |= {"HOME": tmp_path, "WANDB_CONFIG_DIR": tmp_path, "no_proxy": "127.0.0.1"}
        message = error_of("sync", run.path, **login)
        assert "previously created and deleted" in message and "wandb.id=" in message
        bertforge("sync", run.path, "wandb.id=second", **login)
    assert server.keys == {f"api:{KEY}"} and run.read_record()[0] == "second"
    assert [row["loss"] for row in server.streamed["second"]] == [7.0]
