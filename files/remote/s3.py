"""S3 and the stores that speak its protocol.

Requests go through s3fs one at a time, since its file calls retry a listing or an upload only whole, drop the version
of what they read, and take `[` or `?` in a key to delete for a glob.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from botocore import exceptions
from fsspec.asyn import sync
from fsspec.config import conf
from s3fs import S3FileSystem

from bertforge.files.errors import StoreError
from bertforge.files.remote.store import Store, changed, is_transient, missing
from bertforge.files.remote.urls import Url

PART_BYTES = 1 << 24
_MOST_PARTS, _MOST_DELETED = 10_000, 1000  # S3's limits
_UPLOAD_TRIES = 3
_TRANSIENT = (
    "SlowDown", "InternalError", "RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch",
    "OperationAborted", "ConditionalRequestConflict", "Throttling", "ServiceUnavailable",
)  # fmt: skip
_NO_CREDENTIALS = (
    "no S3 credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
    "for a public bucket, set FSSPEC_S3_ANON=true."
)
_DENIED = "access is denied ({code}). Check the credentials, and that they may list, read or write this bucket."
_EXPIRED = "the credentials have expired. Renew them, and run the same command again."
_REMEDIES = {
    "NoSuchBucket": "there is no bucket {bucket}. Check its name, and AWS_ENDPOINT_URL if the store is not Amazon's.",
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "InvalidObjectState": "the object is in cold storage. Restore it first.",
    "RequestTimeTooSkewed": "this machine's clock is too far from the store's. Set it right.",
}


class _Refused(StoreError):
    """`code` lets a request that expects one kind of refusal pick it out."""

    code = ""


def _version(answer: dict[str, Any]) -> str:
    return answer.get("ETag", "").removeprefix("W/").strip('"')


class S3Store(Store):
    def __init__(self) -> None:
        # The libraries' own retries would multiply ours.
        config = {"read_timeout": 30, "max_pool_connections": 32, **conf.get("s3", {}).get("config_kwargs", {})}
        config["retries"] = {"total_max_attempts": 1}
        super().__init__(S3FileSystem(config_kwargs=config, skip_instance_cache=True, use_listings_cache=False))
        self.files.retries = 1

    def diagnose(self, error: Exception, url: Url) -> Exception | str:
        cause = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
        kind = type(cause).__name__
        if isinstance(cause, exceptions.ClientError):
            code = cause.response.get("Error", {}).get("Code", "")
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if code in _TRANSIENT or is_transient(status):
                return f"HTTP {status} {'' if code.isdecimal() else code}".strip()
            if code in ("NoSuchKey", "404"):
                return missing(url)
            usual = _DENIED if status in (401, 403) else "the store refused the request ({code}). Check the URL."
            refused = _Refused(f"{url}: {_REMEDIES.get(code, usual).format(code=code, bucket=url.bucket)}")
            refused.code = code
            return refused
        if isinstance(cause, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return StoreError(f"{url}: {_NO_CREDENTIALS}")
        if "Certificate" in kind or "CERTIFICATE_VERIFY_FAILED" in str(cause):
            return StoreError(f"{url}: the store's certificate is not trusted. Name its authority in AWS_CA_BUNDLE.")
        in_transit = exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
        in_transit |= exceptions.FlexibleChecksumError | exceptions.CredentialRetrievalError
        if isinstance(cause, ValueError | exceptions.BotoCoreError) and not isinstance(cause, in_transit):
            remedy = "Check the URL, AWS_PROFILE and AWS_ENDPOINT_URL, and log in again if the profile needs it."
            return StoreError(f"{url}: the S3 client cannot make the request ({kind}). {remedy}")
        return kind

    def _call(self, method: str, url: Url, **arguments: Any) -> dict[str, Any]:
        request = partial(self.files.call_s3, method, Bucket=url.bucket, **arguments)
        return self.retried(Url(url.scheme, url.path), request)

    def stat(self, url: Url) -> Url | None:
        if not url.key:
            return None
        try:
            answer = self._call("head_object", url, Key=url.key)
        except FileNotFoundError:
            return None
        except _Refused:
            # This answer has no body to say why. A missing key gets it too, if only some prefixes may be listed.
            listed = self._call("list_objects_v2", url, Prefix=url.key, MaxKeys=1).get("Contents", [])
            if any(entry["Key"] == url.key for entry in listed):
                raise
            return None
        return Url(url.scheme, url.path, answer["ContentLength"], _version(answer))

    async def _get(self, url: Url, start: int, stop: int | None) -> bytes:
        part = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        answer = await self.files._call_s3("get_object", Bucket=url.bucket, Key=url.key, **part)
        try:
            if url.version and _version(answer) != url.version:
                raise changed(url)
            if start and "ContentRange" not in answer:
                raise StoreError(f"{url}: the store does not serve ranges. Check the endpoint and any proxy.")
            return (await answer["Body"].read())[: stop and stop - start]  # which checks the body's length
        finally:
            answer["Body"].close()

    def read(self, url: Url, start: int = 0, stop: int | None = None) -> bytes:
        try:
            return self.retried(url, partial(sync, self.files.loop, self._get, url, start, stop))
        except _Refused as refused:
            if refused.code != "InvalidRange":
                raise
        if start < (url.size or 0):
            raise changed(url)
        return b""

    def _pages(self, folder: Url, start: str, **arguments: str) -> Iterator[dict[str, Any]]:
        prefix = f"{folder.key}/{start}" if folder.key else start
        while True:
            yield (page := self._call("list_objects_v2", folder, Prefix=prefix, **arguments))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def walk(self, folder: Url, start: str = "") -> Iterator[Url]:
        for page in self._pages(folder, start):
            for entry in page.get("Contents", []):
                if not entry["Key"].endswith("/"):  # as consoles mark a folder
                    yield Url(folder.scheme, f"{folder.bucket}/{entry['Key']}", entry["Size"], _version(entry))

    def names(self, folder: Url) -> set[str]:
        keys = []
        for page in self._pages(folder, "", Delimiter="/"):
            keys += [entry["Key"] for entry in page.get("Contents", [])]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
        return {key[len(folder.key) :].strip("/") for key in keys} - {""}

    def put(self, url: Url, file: BinaryIO) -> None:
        size = file.seek(0, io.SEEK_END)
        for tries in range(1, _UPLOAD_TRIES + 1):
            file.seek(0)
            try:
                if size > PART_BYTES:
                    self._put_in_parts(url, file, max(PART_BYTES, size // _MOST_PARTS + 1))
                else:
                    self._call("put_object", url, Key=url.key, Body=file.read())
                return
            except _Refused as refused:  # if the answer to the last request was lost, its repeat finds no upload
                if refused.code != "NoSuchUpload" or tries == _UPLOAD_TRIES:
                    raise

    def _put_in_parts(self, url: Url, file: BinaryIO, part_bytes: int) -> None:
        upload = {"Key": url.key, "UploadId": self._call("create_multipart_upload", url, Key=url.key)["UploadId"]}
        try:
            parts = []
            for number, body in enumerate(iter(partial(file.read, part_bytes), b""), 1):
                answer = self._call("upload_part", url, PartNumber=number, Body=body, **upload)
                parts.append({"PartNumber": number, "ETag": answer["ETag"]})
            self._call("complete_multipart_upload", url, MultipartUpload={"Parts": parts}, **upload)
        except BaseException:
            with suppress(Exception):  # parts are billed until then. Once only, as the store may be down.
                self.files.call_s3("abort_multipart_upload", Bucket=url.bucket, **upload)
            raise

    def put_if_unchanged(self, url: Url, content: bytes, version: str | None) -> None:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": f'"{version}"'}
        try:
            with suppress(FileNotFoundError):
                self._call("put_object", url, Key=url.key, Body=content, **condition)
        except _Refused as refused:
            if refused.code != "PreconditionFailed":  # not every store has conditions. Any other cause will recur.
                self._call("put_object", url, Key=url.key, Body=content)

    def remove(self, urls: Sequence[Url]) -> None:
        for bucket in {url.bucket for url in urls}:
            own = [url for url in urls if url.bucket == bucket]
            for first in range(0, len(own), _MOST_DELETED):
                for url in self._remove_batch(own[first : first + _MOST_DELETED]):
                    with suppress(FileNotFoundError):
                        self._call("delete_object", url, Key=url.key)

    def _remove_batch(self, urls: list[Url]) -> list[Url]:
        """Returns those that are left, which are then tried one by one. Some stores take no batches."""
        if len(urls) > 1:
            with suppress(_Refused):
                batch = {"Objects": [{"Key": url.key} for url in urls], "Quiet": True}
                failed = {one["Key"] for one in self._call("delete_objects", urls[0], Delete=batch).get("Errors", [])}
                return [url for url in urls if url.key in failed]
        return urls
