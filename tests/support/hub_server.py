"""The part of the Hugging Face Hub's protocol that lists and serves a data set, on loopback."""

import hashlib
import threading
from contextlib import contextmanager
from unittest.mock import patch

import flask
from huggingface_hub import HfApi
from werkzeug.serving import make_server

from bertforge.files.remote import clients
from bertforge.files.remote.datasets import HubStore
from support.s3_server import Quiet

_PAGE = 3


def _hash(content):
    return hashlib.sha1(content).hexdigest()


def _refuse(status, code):
    flask.abort(flask.Response("{}", status, {"X-Error-Code": code}))


class Hub:
    """Holds the data set `owner/name`. Any other is private, and `owner/gated` is gated."""

    def __init__(self):
        self.commits, self.branches, self.requests, self.statuses = {}, {}, [], []  # the last answer the next requests
        self.app = app = flask.Flask(__name__)
        app.before_request(self._note)
        app.get("/api/datasets/owner/<name>/revision/<path:revision>")(self._about)
        app.get("/api/datasets/owner/<name>/tree/<revision>", defaults={"folder": ""})(self._tree)
        app.get("/api/datasets/owner/<name>/tree/<revision>/<path:folder>")(self._tree)
        app.get("/datasets/owner/<name>/resolve/<path:rest>")(self._file)

    def push(self, files, branch="main"):
        self.branches[branch] = commit = _hash(repr(files).encode())
        self.commits[commit] = files

    def _note(self):
        self.requests.append(flask.request.path)
        if self.statuses:
            flask.abort(self.statuses.pop())

    def _commit(self, name, revision):
        if name != "name":
            _refuse(401, "GatedRepo" if name == "gated" else "RepoNotFound")
        commit = self.branches.get(revision, revision)
        return commit if commit in self.commits else _refuse(404, "RevisionNotFound")

    def _about(self, name, revision):
        return {"id": f"owner/{name}", "sha": self._commit(name, revision)}

    def _tree(self, name, revision, folder):
        files, request = self.commits[self._commit(name, revision)], flask.request
        inside = [path for path in files if path.startswith(f"{folder}/".lstrip("/"))] or _refuse(404, "EntryNotFound")
        entries = [
            {"type": "file", "path": path, "size": len(files[path]), "oid": _hash(files[path])} for path in inside
        ]
        start = int(request.args.get("cursor", 0))
        link = f'<{request.base_url}?cursor={start + _PAGE}>; rel="next"'
        return entries[start : start + _PAGE], {"Link": link} if start + _PAGE < len(entries) else {}

    def _file(self, name, rest):
        revision = next((one for one in self.branches if rest.startswith(f"{one}/")), rest.partition("/")[0])
        commit = self._commit(name, revision)
        if (content := self.commits[commit].get(rest[len(revision) + 1 :])) is None:
            _refuse(404, "EntryNotFound")
        response = flask.Response(content, headers={"ETag": f'"{_hash(content)}"', "X-Repo-Commit": commit})
        return response.make_conditional(flask.request, accept_ranges=True, complete_length=len(content))


@contextmanager
def hub_server():
    """Meanwhile this process takes every URL to it."""
    hub, store = Hub(), HubStore()
    server = make_server("127.0.0.1", 0, hub.app, threaded=True, request_handler=Quiet)
    store.files = HfApi(endpoint=f"http://127.0.0.1:{server.port}")
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        with patch.object(clients, "_started", {}), patch.object(clients, "_start", lambda url: store):
            yield hub
    finally:
        server.shutdown()
        server.server_close()
