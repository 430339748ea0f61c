"""Putting texts through the filters that some keys choose."""

from functools import cache

from benchmarks.corpora import documents_in_files
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.filters.applying import apply_filters
from bertforge.preprocessing.filters.chain import chosen_filters
from bertforge.preprocessing.readers.documents import cut_documents, text_of
from bertforge.preprocessing.settings import CorpusSettings, PreprocessSettings
from support.commands import shared_corpus


def documents_of(texts):
    """Each has its index as its id."""
    return [
        next(cut_documents(text.split("\n"), 1 << 30, str(index), f"https://example.org/{index}"))
        for index, text in enumerate(texts)
    ]


def filtered(texts, language="auto", **keys):
    filters = chosen_filters(PreprocessSettings(language=language, **keys))
    return apply_filters(documents_of(texts), filters, language)


def reasons(texts, language="auto", **keys):
    """None for a text that is kept."""
    dropped = {one.document.id: one.reason for one in filtered(texts, language, **keys).rejected}
    return [dropped.get(str(index)) for index in range(len(texts))]


@cache
def real_texts(name):
    files = find_corpus(CorpusSettings([str(shared_corpus(name))], "unused")).files
    return [text_of(document) for document in documents_in_files(files)]
