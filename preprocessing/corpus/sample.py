"""A slice of a corpus, on which settings can be tried quickly."""

from bertforge.preprocessing.corpus.sources import Corpus


def sample_of(corpus: Corpus, megabytes: float) -> Corpus:
    return corpus
