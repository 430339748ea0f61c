"""The keys of `dedup=near`."""

from dataclasses import dataclass

from bertforge.files.errors import UserError
from bertforge.files.keys import key

_MOST_BANDS, _MOST_ROWS = 64, 16
_CHANCE_AT_THRESHOLD = 0.75


@dataclass
class NearSettings:
    threshold: float = key(
        0.75, "the Jaccard similarity of two documents' shingles from which the later is dropped", least=0.5, most=1
    )
    ngram: int = key(5, "words in a shingle", least=1, most=64)
    fold_numbers: bool = key(False, "take all numbers as one word, so that pages that differ only in them are copies")
    bands: int = key(14, "MinHash bands; documents that agree in one are compared", least=1, most=_MOST_BANDS)
    rows: int | None = key(
        None, "hashes in a band; null suits them to the threshold, and is 8 at 0.75", least=1, most=_MOST_ROWS
    )


def band_rows(near: NearSettings) -> int:
    """Unless given, the most with which three quarters of the pairs at the threshold agree in some band."""
    if near.rows:
        return near.rows
    enough = [
        rows
        for rows in range(1, _MOST_ROWS + 1)
        if 1 - (1 - near.threshold**rows) ** near.bands >= _CHANCE_AT_THRESHOLD
    ]
    return max(enough, default=1)


def check_near(dedup: bool | str, near: NearSettings) -> None:
    for name, default in vars(NearSettings()).items():
        if dedup != "near" and getattr(near, name) != default:
            raise UserError(
                f"near.{name} has no effect with dedup={str(dedup).lower()}. Set dedup=near, or leave it out."
            )
