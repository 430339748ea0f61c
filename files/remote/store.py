"""What Bertforge asks of a store, in fsspec's general calls, with retries. S3 and the Hub have shorter ways."""

import errno
import logging
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

from bertforge.files.errors import StoreError, UserError
from bertforge.files.remote.urls import Url

log = logging.getLogger(__name__)

Result = TypeVar("Result")

RETRY_VARIABLE = "BERTFORGE_RETRY_SECONDS"
TRIES, _QUIET_TRIES, _RETRY_SECONDS = 10, 4, 120.0
_jitter = random.SystemRandom()  # forked workers must not all come back at once


def missing(url: Url) -> Exception:
    if url.version:
        return changed(url)
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))


def changed(url: Url) -> StoreError:
    return StoreError(f"{url} was replaced or deleted while it was being read. Run again once it no longer changes.")


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _pauses() -> list[float]:
    """Each is twice the one before."""
    given = os.environ.get(RETRY_VARIABLE) or str(_RETRY_SECONDS)
    if not given.replace(".", "", 1).isdecimal():
        raise UserError(f"{RETRY_VARIABLE}={given} is not a number of seconds.")
    return [float(given) / 2**halvings * _jitter.uniform(0.75, 1.25) for halvings in range(TRIES - 1, 0, -1)]


class Store:
    def __init__(self, files: Any) -> None:
        self.files = files  # an fsspec file system

    def diagnose(self, error: Exception, url: Url) -> Exception | str:
        """The error to raise, or in a few words a fault that may pass. A library's own words may hold a credential."""
        status = getattr(error, "code", None)
        if isinstance(error, FileNotFoundError):
            return missing(url)
        is_denied = isinstance(error, OSError) and str(error).startswith("Forbidden")  # as gcsfs reports HTTP 403
        if is_denied or isinstance(error, PermissionError) or status in (401, 403):
            return StoreError(f"{url}: access is denied. Check the credentials, and what they allow in this bucket.")
        if isinstance(status, int) and not is_transient(status):
            return StoreError(f"{url}: the store refused the request (HTTP {status}). Check the URL.")
        if isinstance(error, ValueError):
            return StoreError(f"{url}: the store's library refused the request. Check the URL and the credentials.")
        return f"HTTP {status}" if isinstance(status, int) else type(error).__name__

    def retried(self, url: Url, request: Callable[[], Result]) -> Result:
        for tries, pause in enumerate([*_pauses(), None], 1):
            try:
                return request()
            except UserError:
                raise
            except Exception as error:  # the client's, its HTTP library's and the socket's have no other common base
                fault = self.diagnose(error, url)
            if isinstance(fault, Exception):
                raise fault
            if tries == _QUIET_TRIES:
                log.warning("%s: the store has failed %d times (%s). Still trying.", url, tries, fault)
            time.sleep(pause or 0)
        raise StoreError(
            f"{url}: the store failed {TRIES} times in a row ({fault}). "
            "Check the network and the endpoint, and run the same command again."
        )

    def _listed(self, scheme: str, entry: dict[str, Any]) -> Url:
        return Url(scheme, entry["name"], int(entry["size"]), str(entry.get("generation") or entry["created"]))

    def stat(self, url: Url) -> Url | None:
        """With the object's present size and version. None if there is no such object."""
        with suppress(FileNotFoundError):
            entry = self.retried(Url(url.scheme, url.path), partial(self.files.info, url.path))
            return self._listed(url.scheme, entry) if entry["type"] == "file" else None
        return None

    def read(self, url: Url, start: int = 0, stop: int | None = None) -> bytes:
        """Less if the object ends before `stop`. If `url` has a version, the bytes are that version's."""
        content = self.retried(url, partial(self.files.cat_file, url.path, start, stop))
        if url.version and (self.stat(url) or Url("", "")).version != url.version:
            raise changed(url)
        return content

    def walk(self, folder: Url, start: str = "") -> Iterator[Url]:
        """The objects at any depth whose names in `folder` begin with `start`, with their sizes and versions."""
        with suppress(FileNotFoundError):
            for name, entry in self.retried(folder, partial(self.files.find, folder.path, detail=True)).items():
                if name.startswith(f"{folder.path}/{start}") and not name.endswith("/"):
                    yield self._listed(folder.scheme, entry)

    def names(self, folder: Url) -> set[str]:
        """Of the files and folders directly in it."""
        with suppress(FileNotFoundError):
            paths = self.retried(folder, partial(self.files.ls, folder.path, detail=False))
            return {path[len(folder.path) :].strip("/") for path in paths} - {""}
        return set()

    def put(self, url: Url, file: BinaryIO) -> None:
        """All of the file, which appears whole or not at all."""
        with tempfile.NamedTemporaryFile() as named:  # a file that fsspec opens to write is committed even on an error
            file.seek(0)
            shutil.copyfileobj(file, named)
            named.flush()
            self.retried(url, partial(self.files.put_file, named.name, url.path))

    def put_if_unchanged(self, url: Url, content: bytes, version: str | None) -> None:
        """May do nothing if the object is no longer of that version (None: absent). Read it back to learn which."""
        self.retried(url, partial(self.files.pipe_file, url.path, content))

    def remove(self, urls: Sequence[Url]) -> None:
        for url in urls:
            with suppress(FileNotFoundError):
                self.retried(Url(url.scheme, url.path), partial(self.files.rm_file, url.path))
