"""A filter that the user writes: one function, in a file or in an installed module."""

import functools
import hashlib
import importlib
import inspect
import reprlib
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from bertforge.files.errors import UserError
from bertforge.preprocessing.filters.base import Dropped
from bertforge.preprocessing.readers.documents import Document, id_of, text_of, url_of

_LONGEST_REASON = 80
_RETURN = f"Return True to keep a document, and False or a reason of up to {_LONGEST_REASON} characters to drop it."


class Page(NamedTuple):
    """What the function is given."""

    text: str
    id: str
    url: str


@functools.cache
def _run_file(name: str, source: bytes) -> ModuleType:
    """Once in each process, since the file may load a model."""
    module = ModuleType(f"bertforge_filter_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = name
    sys.modules[module.__name__] = module  # where dataclasses look for it
    exec(compile(source, name, "exec", dont_inherit=True), vars(module))
    return module


def _described(error: BaseException, module: str) -> str:
    """With the last line of the user's module that it passed through."""
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{type(error).__name__} in line {error.lineno} of {Path(error.filename or '').name}: {error.msg}"
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if module in (frame.f_code.co_filename, frame.f_globals.get("__name__"))]
    message = " ".join(str(error).split())[:300].rstrip(".")
    return type(error).__name__ + (f" in line {lines[-1]}" if lines else "") + (f": {message}" if message else "")


@dataclass(frozen=True)
class OwnFilter:
    place: str  # the file as the user named it, or the module
    function: str
    source: bytes | None  # a file's, which workers on other machines could not read

    @classmethod
    def named(cls, given: str) -> "OwnFilter":
        place, _, function = given.rpartition(":")
        try:
            source = Path(place).expanduser().read_bytes() if place.endswith(".py") else None
        except OSError as error:
            raise UserError(f"filters: cannot read {place}: {error.strerror}. Name a file on this machine.") from None
        own = cls(place, function, source)
        own._load()
        return own

    @property
    def name(self) -> str:
        return f"{Path(self.place).name}:{self.function}"

    @property
    def settings(self) -> dict[str, Any]:
        source = self.source
        if source is None:
            file = getattr(self._module(), "__file__", None)
            source = Path(file).read_bytes() if file and Path(file).is_file() else b""
        return {"sha256": hashlib.sha256(source).hexdigest()}

    def _module(self) -> ModuleType:
        try:
            return importlib.import_module(self.place) if self.source is None else _run_file(self.place, self.source)
        except (Exception, SystemExit) as error:
            remedy = "Mend it."
            if isinstance(error, ImportError):
                remedy = "What is imported must be installed for every worker. A file is named as FILE.py:FUNCTION."
            raise UserError(f"filters: cannot load {self.place}: {_described(error, self.place)}. {remedy}") from None

    def _load(self) -> Callable[[Page], object]:
        module = self._module()
        function = getattr(module, self.function, None)
        if not callable(function):
            found = [name for name, value in vars(module).items() if inspect.isfunction(value)]
            has = f"It has {', '.join(found[:10])}." if found else "It has none."
            raise UserError(f"filters: {self.place} has no function {self.function}. {has}")
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise UserError(
                f"filters: {self._where(function)} must take one argument, which has .text, .id and .url."
            ) from None
        except ValueError:  # compiled functions may not say what they take
            pass
        return function

    def _where(self, function: Callable) -> str:
        code = getattr(inspect.unwrap(function), "__code__", None)
        return f"{self.place}:{self.function}" + (f" (line {code.co_firstlineno})" if code else "")

    def _error(self, function: Callable, page: Page, what: str, remedy: str) -> UserError:
        document = f"{page.id}, which starts {page.text[:40]!r}".removeprefix(", ")
        return UserError(f"filters: for the document {document}, {self._where(function)} {what}. {remedy}")

    def __call__(self, documents: Sequence[Document], language: str, notes: Counter[str]) -> list[Document | Dropped]:
        function = self._load()
        verdicts: list[Document | Dropped] = []
        for document in documents:
            page = Page(text_of(document), id_of(document), url_of(document))
            try:
                answer = function(page)
            except (Exception, SystemExit) as error:
                raised = _described(error, self.place)
                raise self._error(function, page, f"raised {raised}", "Mend the function.") from None
            if isinstance(answer, bool | np.bool_):
                verdicts.append(document if answer else Dropped("returned False"))
                continue
            reason, _, detail = answer.partition(": ") if isinstance(answer, str) else ("", "", "")
            # The text itself comes from a function that means to edit it, and would drop every document.
            if not (reason.strip() and reason.isprintable() and len(reason) <= _LONGEST_REASON) or answer == page.text:
                raise self._error(function, page, f"returned {reprlib.repr(answer)}", _RETURN)
            verdicts.append(Dropped(reason, detail[:200]))
        return verdicts
