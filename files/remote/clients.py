"""One client for each kind of store in each process, started on first use."""

import os

from bertforge.files.errors import StoreError
from bertforge.files.remote.store import Store
from bertforge.files.remote.urls import Url, require_library

_CHOOSING_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_ACCESS_KEY_ID")
# A forked process keeps its parent's unused: to free them would close connections that the parent still has open.
_started: dict[tuple[object, ...], Store] = {}


def _start(url: Url) -> Store:
    require_library(url, str(url))
    if url.scheme == "s3":
        from bertforge.files.remote.s3 import S3Store

        return S3Store()
    if url.scheme == "hf":
        from bertforge.files.remote.datasets import HubStore

        return HubStore()
    import fsspec

    try:
        return Store(fsspec.filesystem(url.scheme, skip_instance_cache=True, use_listings_cache=False))
    except Exception as error:  # gcsfs looks for credentials as it starts
        remedy = "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`."
        raise StoreError(f"{url}: the store's client did not start ({type(error).__name__}). {remedy}") from None


def store_of(url: Url) -> Store:
    key = (os.getpid(), url.scheme, *map(os.environ.get, _CHOOSING_VARIABLES))
    return _started.get(key) or _started.setdefault(key, _start(url))
