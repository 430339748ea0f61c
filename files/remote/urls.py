"""The name of a file or folder in a store, and which URLs a user may give."""

import importlib.util
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from bertforge.files.errors import UserError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]*)://")
_OTHER_SPELLINGS = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}
_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}  # (module, extra)
# A secret key may hold slashes, so the password does not end at one.
_USER = re.compile(r"://([^/@\s,]*|[^/@\s,:]*:(?!\d+/)[^@\s]*)@")
_SIGNED = re.compile(
    r"(?i)://.*[?&](x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(signature|token|secret|password|key|key_?id|accessid)|sig)="
)


@dataclass(frozen=True, order=True)
class Url:
    """Like a `PurePath`, it does no I/O, and it holds no client or credential. A key is taken letter for letter.

    One that comes from a listing has the object's size and version, and only that version is ever read through it.
    """

    scheme: str
    path: str  # bucket/key, with no slash at the end
    size: int | None = field(default=None, compare=False, repr=False)
    version: str = field(default="", compare=False, repr=False)
    commit: str = field(default="", compare=False, repr=False)  # on the Hub, one that has that version

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str | PurePosixPath) -> "Url":
        return Url(self.scheme, f"{self.path}/{name}") if str(name) not in ("", ".") else self

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def key(self) -> str:
        return self.path.partition("/")[2]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name).suffixes

    @property
    def parent(self) -> "Url":
        return Url(self.scheme, self.path.rpartition("/")[0] or self.path)

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "Url":
        return self.with_name(self.stem + suffix)

    def is_relative_to(self, other: object) -> bool:
        return isinstance(other, Url) and f"{self}/".startswith(f"{other}/")

    def relative_to(self, other: object) -> PurePosixPath:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not in {other}")
        return PurePosixPath(str(self)[len(str(other)) + 1 :])


def is_url(given: str) -> bool:
    return bool(_SCHEME.match(given))


def refuse_credentials(text: str, setting: str) -> None:
    """Settings are printed and stored, so the error does not repeat `text`."""
    if _USER.search(text) or _SIGNED.search(text):
        raise UserError(
            f"{setting} has a URL with a user, a password or a signature, which would be stored with the results. "
            "Give a plain URL, and the credentials in the store's own variables or files, such as AWS_ACCESS_KEY_ID."
        )


def parse_url(given: str, setting: str) -> Url:
    refuse_credentials(given, setting)
    scheme, _, path = given.partition("://")
    url = Url(_OTHER_SPELLINGS.get(scheme.lower(), scheme.lower()), path.rstrip("/"))
    if url.scheme not in ("s3", "gs", "hf"):
        raise UserError(
            f"{setting}: {scheme}:// is not supported. Use a path, s3://, gs:// or hf://datasets/, "
            "or download the files first."
        )
    if not re.fullmatch(r"[\w.-]+", url.bucket, re.ASCII):
        raise UserError(f"{setting} has a URL that names no bucket. Write {url.scheme}://BUCKET/FOLDER.")
    if url.scheme == "hf" and not re.match(r"datasets/[\w.-]+/[\w.-]+($|[@/])", url.path):
        raise UserError(
            f"{setting}={given} names no data set. Write hf://datasets/OWNER/NAME, then any folder or glob. "
            "A model goes by its Hub name alone."
        )
    require_library(url, f"{setting}={given}")
    return url


def require_library(url: Url, place: str) -> None:
    module, extra = _EXTRAS.get(url.scheme, ("huggingface_hub", ""))
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{place} needs {module}, which is not installed. Run: pip install 'bertforge[{extra}]'")
