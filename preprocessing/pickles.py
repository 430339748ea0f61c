"""Passing Python objects through scratch, which others may be able to write to if it is in a bucket.

What the job sends to its workers is checked against a digest that travels through Beam. What the workers send back has
no such digest when a job resumes, so it may hold only plain data.
"""

import dataclasses
import hashlib
import io
import pickle
import sys
from typing import Any, Generic, TypeVar

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.remote.urls import Url
from bertforge.files.stores import Location

Value = TypeVar("Value")
_PLAIN = {
    "builtins": ("set", "frozenset", "slice", "bytearray"),
    "collections": ("Counter",),
    "numpy": ("dtype", "ndarray"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "numpy._core.numeric": ("_frombuffer",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}
_OWN = "bertforge.preprocessing."


def _tampered(place: object) -> UserError:
    return UserError(f"{place} is not what this job wrote. Put scratch where nobody else writes, and start again.")


@dataclasses.dataclass(frozen=True)
class Stored(Generic[Value]):
    """A small handle on a large value."""

    path: Location
    digest: str

    @classmethod
    def write(cls, value: Value, folder: Location, name: str) -> "Stored[Value]":
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        digest = hashlib.sha256(content).hexdigest()
        path = folder / f"{name}-{digest[:12]}"
        stores.write_bytes(path, content)
        return cls(path, digest)

    def read(self) -> Value:
        content = stores.read_bytes(self.path)
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise _tampered(self.path)
        return pickle.loads(content)


def _is_plain_class(found: Any, module: str) -> bool:
    if not isinstance(found, type) or "__call__" in dir(found):
        return False
    is_record = dataclasses.is_dataclass(found) or issubclass(found, tuple)
    return issubclass(found, UserError | OSError) or (is_record and module.startswith(_OWN))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if "." not in name and (module in _PLAIN or module in sys.modules or module.startswith(_OWN)):
            found = super().find_class(module, name)
            if name in _PLAIN.get(module, ()) or found is Url or _is_plain_class(found, module):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def load_plain(content: bytes, place: Location) -> Any:
    """Arrays, built-in values, paths, errors, and the dataclasses and named tuples of this package."""
    try:
        return _PlainUnpickler(io.BytesIO(content)).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise _tampered(f"{place} ({error})") from None
