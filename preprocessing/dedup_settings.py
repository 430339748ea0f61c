"""The keys of `dedup=near`."""

from dataclasses import dataclass

from bertforge.files.keys import key


@dataclass
class NearSettings:
    ngram: int = key(5, "words in a shingle", least=1, most=64)
