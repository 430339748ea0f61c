"""What a filter is."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from bertforge.preprocessing.readers.documents import Document

Item = TypeVar("Item")


@dataclass(frozen=True)
class Dropped:
    reason: str  # the rule, in a few words that are the same for every document that breaks it
    detail: str = ""  # about this document, for the sample: the figure that was measured, say


class Filter(Protocol):
    """It is pickled to the workers. Its verdict on a document does not depend on the others in the batch."""

    @property
    def name(self) -> str:
        """Its step in the report's funnel."""

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides its verdicts, as JSON values for the manifest."""

    def __call__(self, documents: Sequence[Document], language: str, notes: Counter[str]) -> list[Document | Dropped]:
        """Each document as it is kept, or why it is not.

        `language` is the source's key, which may be auto. `notes` counts what else the report should say.
        """


def in_batches(items: Iterable[Item], size_of: Callable[[Item], int], full: int) -> Iterator[list[Item]]:
    """A batch ends with the item that makes it `full`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= full:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
