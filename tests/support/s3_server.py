"""An S3 server on loopback: moto, behind a layer that logs requests and makes some of them fail."""

import itertools
import os
import random
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

# The last three: no answer; half of the answer's body; and no answer to a request that was carried out.
FAULTS = ("500", "503", "drop", "cut", "lost")
_ERRORS = {"500": "InternalError", "503": "SlowDown", "403": "AccessDenied", "501": "NotImplemented"}
_bucket_numbers = itertools.count()


class Logged(NamedTuple):
    method: str  # GET, HEAD, PUT, POST, DELETE, or LIST
    url: str  # s3://bucket/key; of a LIST, its prefix
    range: tuple[int, int] | None  # [start, stop)
    query: dict
    headers: dict


class Quiet(WSGIRequestHandler):
    def log(self, *arguments):
        pass


def _logged(request):
    url, is_listing = f"s3:/{request.path}", "list-type" in request.args
    if is_listing:
        url = f"{url.rstrip('/')}/{request.args.get('prefix', '')}"
    part = request.range.ranges[0] if request.range else None
    return Logged("LIST" if is_listing else request.method, url, part, request.args.to_dict(), dict(request.headers))


class S3Server:
    """`put`, `upload`, `contents` and `download` go straight to the store: they are not logged and do not fail."""

    def __init__(self):
        self.requests, self.faults, self.variables = [], Counter(), {}
        self._moto, self._backend = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._choose_fault, self._lock, self._buckets = lambda request: None, threading.Lock(), []

    def bucket(self):
        """The URL of a new, empty one."""
        self._buckets.append(name := f"bucket-{next(_bucket_numbers)}")
        self._backend.create_bucket(name, "us-east-1")
        return f"s3://{name}"

    def put(self, url, content):
        bucket, _, key = str(url).removeprefix("s3://").partition("/")
        with self._lock:
            self._backend.put_object(bucket, key, content.encode() if isinstance(content, str) else content)
        return str(url)

    def upload(self, local, url):
        """A file or a folder."""
        if local.is_file():
            return self.put(url, local.read_bytes())
        for file in local.rglob("*"):
            if file.is_file():
                self.put(f"{url}/{file.relative_to(local)}", file.read_bytes())
        return str(url)

    def contents(self, url):
        """Of a folder, in the form of `support.commands.contents`."""
        bucket, _, prefix = f"{str(url).removeprefix('s3://').rstrip('/')}/".partition("/")
        with self._lock:
            keys = [name for name in self._backend.get_bucket(bucket).keys if name.startswith(prefix)]
            return {name.removeprefix(prefix): self._backend.get_object(bucket, name).value for name in keys}

    def download(self, url, folder):
        for name, content in self.contents(url).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    def unfinished_uploads(self, url):
        return len(self._backend.get_bucket(str(url).split("/")[2]).multiparts)

    @contextmanager
    def failing(self, share=1.0, kinds=FAULTS, seed=0, when=lambda request: True):
        """That share of the requests for which `when` holds fail. Besides FAULTS, a kind may be "403" or "501"."""
        draws = random.Random(seed)
        self._choose_fault = lambda request: draws.choice(kinds) if when(request) and draws.random() < share else None
        try:
            yield self
        finally:
            self._choose_fault = lambda request: None

    def __call__(self, environ, start_response):
        request = Request(environ)
        self.requests.append(logged := _logged(request))
        if fault := self._choose_fault(logged):
            self.faults[fault] += 1
        if fault in (*_ERRORS, "drop"):
            request.get_data()
            error = f"<Error><Code>{_ERRORS.get(fault)}</Code><Message>Injected</Message></Error>"
            response = Response(error, int(fault) if fault in _ERRORS else 500)
        else:
            with self._lock:  # moto's conditional writes are not atomic
                response = Response.from_app(self._moto, environ, buffered=True)
        if fault == "cut" and response.data:
            start_response(response.status, response.headers.to_wsgi_list())
            return [response.data[: len(response.data) // 2]]
        if fault in ("drop", "lost", "cut"):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return response(environ, start_response)

    def discard(self):
        for name in self._buckets:
            self._backend.get_bucket(name).keys.clear()


@contextmanager
def s3_server():
    """Meanwhile its `variables` are in the environment, so this process and the commands that it starts reach it."""
    store = S3Server()
    server = make_server("127.0.0.1", 0, store, threaded=True, request_handler=Quiet)
    store.variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "MADEUPKEYID",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BERTFORGE_RETRY_SECONDS": "0.05",
    }
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    try:
        with patch.dict(os.environ, others | store.variables, clear=True):
            yield store
    finally:
        server.shutdown()
        server.server_close()
        store.discard()
