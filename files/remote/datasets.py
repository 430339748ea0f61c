"""A data set's files on the Hugging Face Hub, which are only read.

A file from a listing is read at that listing's commit, so a push cannot change it under a job. Its version is its own
hash, so a job still resumes after a push that left it alone.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import errors, utils

from bertforge.files.errors import StoreError, UserError
from bertforge.files.remote.store import Store, is_transient, missing
from bertforge.files.remote.urls import Url

_NAME = re.compile(r"(?s)(datasets/([^/]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?)/?(.*)")
_TIMEOUT_SECONDS = 30


class _Place(NamedTuple):
    root: str  # of the URL's path, up to the revision
    repository: str
    revision: str
    path: str


def _place(url: Url) -> _Place:
    if not (found := _NAME.fullmatch(url.path)):
        raise UserError(f"{url} names no data set. Write hf://datasets/OWNER/NAME.")
    return _Place(found[1], found[2], url.commit or unquote(found[3] or "main"), found[4])


def _only_read(url: Url) -> UserError:
    return UserError(f"{url}: the Hub is only read. Name a folder on a disk, or in s3:// or gs://.")


class HubStore(Store):
    def __init__(self) -> None:
        super().__init__(huggingface_hub.HfApi())

    def diagnose(self, error: Exception, url: Url) -> Exception | str:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.OfflineModeIsEnabled):
            return StoreError(f"{url}: HF_HUB_OFFLINE is set. Unset it, or download the files and name their folder.")
        if isinstance(error, errors.HFValidationError):
            return UserError(f"{url}: that is not the name of a data set. Write hf://datasets/OWNER/NAME.")
        if isinstance(error, errors.GatedRepoError):
            return StoreError(f"{url}: the data set is gated. Ask for access on its page, and run `hf auth login`.")
        if isinstance(error, errors.RevisionNotFoundError):
            return StoreError(f"{url}: the data set has no such revision. After @, name a branch, tag or commit.")
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
            return StoreError(f"{url}: the data set is unknown or private. Check the name, or run `hf auth login`.")
        if status == 404:
            return missing(url)
        if status and not is_transient(status):
            return StoreError(f"{url}: the Hub refused the request (HTTP {status}). Check the URL.")
        return f"HTTP {status}" if status else type(error).__name__

    def _address(self, url: Url) -> str:
        _, repository, revision, path = _place(url)
        return huggingface_hub.hf_hub_url(
            repository, path, repo_type="dataset", revision=revision, endpoint=self.files.endpoint
        )

    def stat(self, url: Url) -> Url | None:
        def ask() -> Any:
            return huggingface_hub.get_hf_file_metadata(self._address(url), timeout=_TIMEOUT_SECONDS)

        if _place(url).path:
            with suppress(FileNotFoundError):
                found = self.retried(url, ask)
                return Url(url.scheme, url.path, found.size, found.etag, found.commit_hash)
        return None

    def _get(self, url: Url, start: int, stop: int | None) -> bytes:
        headers = utils.build_hf_headers() | {"Accept-Encoding": "identity"}
        if start or stop:
            headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        with utils.get_session().stream("GET", self._address(url), headers=headers, timeout=_TIMEOUT_SECONDS) as answer:
            if answer.status_code == 416:  # the range starts after the end
                return b""
            utils.hf_raise_for_status(answer)
            if answer.status_code == 200 and (
                start or int(answer.headers.get("Content-Length", 0)) > (stop or 1 << 62)
            ):
                raise StoreError(f"{url}: the server does not serve ranges. Check HF_ENDPOINT and any proxy.")
            return answer.read()

    def read(self, url: Url, start: int = 0, stop: int | None = None) -> bytes:
        return self.retried(url, partial(self._get, url, start, stop))

    def _tree(self, folder: Url, recursive: bool) -> tuple[str, list[Any]]:
        """(the commit, its entries)"""
        _, repository, revision, path = _place(folder)
        with suppress(FileNotFoundError):
            about = partial(self.files.dataset_info, repository, revision=revision, timeout=_TIMEOUT_SECONDS)
            commit = self.retried(folder, partial(about, expand=["sha"])).sha
            tree = partial(self.files.list_repo_tree, repository, path or None, repo_type="dataset", revision=commit)
            return commit, self.retried(folder, lambda: list(tree(recursive=recursive)))
        return "", []

    def walk(self, folder: Url, start: str = "") -> Iterator[Url]:
        root, (commit, entries) = _place(folder).root, self._tree(folder, recursive=True)
        for entry in entries:
            path = f"{root}/{entry.path}"
            if isinstance(entry, huggingface_hub.RepoFile) and path.startswith(f"{folder.path}/{start}"):
                yield Url(folder.scheme, path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id, commit)

    def names(self, folder: Url) -> set[str]:
        _, entries = self._tree(folder, recursive=False)
        return {entry.path.rpartition("/")[2] for entry in entries if entry.path != _place(folder).path}

    def put(self, url: Url, file: BinaryIO) -> None:
        raise _only_read(url)

    def put_if_unchanged(self, url: Url, content: bytes, version: str | None) -> None:
        raise _only_read(url)

    def remove(self, urls: Sequence[Url]) -> None:
        raise _only_read(urls[0])
