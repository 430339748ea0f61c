"""The first stage of `preprocess`: documents to sentences to ids, in blocks that bound a worker's memory."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bertforge.files import stores
from bertforge.files.stores import Location
from bertforge.preprocessing import ragged
from bertforge.preprocessing.corpus import languages
from bertforge.preprocessing.corpus.counts import NO_TOKEN, TokenBlock, Tokenized
from bertforge.preprocessing.corpus.token_counts import PackedCounts
from bertforge.preprocessing.corpus.token_files import names_path
from bertforge.preprocessing.corpus.word_starts import word_starts
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.filters.base import Filter
from bertforge.preprocessing.readers.documents import Document, id_of, url_of
from bertforge.preprocessing.tokenizer.bert_style import BertStyleTokenizer
from bertforge.preprocessing.tokenizer.encoding import Tokenizer, marked_dtype
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

BLOCK_BYTES = 1 << 24
# What an object takes beside its text, in bytes of text that cost as much memory.
_DOCUMENT_BYTES, _SENTENCE_BYTES = 32, 8
_NAMES = pa.schema({"id": pa.string(), "url": pa.string()})
_IDS_A_COUNT = 1 << 19  # bincount copies them to eight bytes each
_LINE_CHARACTERS = 120  # that tell one repeated line from another


@dataclass
class _Text:
    """A section's documents."""

    file_index: int
    language: str
    documents: list[Document]
    sentences: pa.Array
    sentence_counts: list[int]


def _blocks(item: WorkItem, filters: Sequence[Filter], result: Tokenized, keeps_spaces: bool) -> Iterator[list[_Text]]:
    block: list[_Text] = []
    size, split_sentences = 0, languages.split_spaced_sentences if keeps_spaces else languages.split_sentences
    for file, documents in result.read_counts.read(item, filters):
        language = languages.detect_language(documents) if file.options.language == "auto" else file.options.language
        split = [split_sentences(document, language) for document in documents]
        sentences = pa.array([sentence for document in split for sentence in document], pa.large_string())
        result.languages[language] += sentences.nbytes
        block.append(_Text(file.index, language, documents, sentences, list(map(len, split))))
        size += sentences.nbytes + _DOCUMENT_BYTES * len(documents) + _SENTENCE_BYTES * len(sentences)
        if size >= BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


class _Encoded(NamedTuple):
    ids: np.ndarray
    sentence_bounds: np.ndarray
    continues: np.ndarray  # by token: whether it continues a word


def _count_overlong(sentences: pa.Array, tokenizer: BertStyleTokenizer, result: Tokenized) -> None:
    if words := tokenizer.overlong_words(sentences):
        reason = f"words of over {tokenizer.longest_word} characters"
        result.read_counts.dropped[f"{reason}, each of which becomes one [UNK]"] += len(words)
        result.read_counts.dropped[f"characters in {reason}"] += sum(map(len, words))


def _by_sentence(block: list[_Text], sentences: pa.Array, tokenizer: BertStyleTokenizer, result: Tokenized) -> _Encoded:
    ids, sentence_lengths = tokenizer.encode_corpus(sentences)
    sentence_bounds = ragged.offsets_of(sentence_lengths)
    with_unknown = np.unique(np.searchsorted(sentence_bounds, np.flatnonzero(ids == tokenizer.unk), side="right") - 1)
    _count_overlong(sentences.take(with_unknown), tokenizer, result)

    continues = ragged.look_up(~tokenizer.starts_word, ids)
    result.words += len(ids) - int(np.count_nonzero(continues))
    text_bounds = sentence_bounds[ragged.offsets_of(np.array([len(text.sentences) for text in block]))]
    is_han = tokenizer.han_characters > 0
    for text, start, stop in zip(block, text_bounds[:-1], text_bounds[1:], strict=True):
        if languages.has_chinese_words(text.language):
            places = start + np.flatnonzero(ragged.look_up(is_han, ids[start:stop]))
            own_bounds = sentence_bounds[slice(*np.searchsorted(sentence_bounds, [start, stop]))]
            continues[languages.word_continuations(places, tokenizer.han_characters[ids[places]], own_bounds)] = True
    return _Encoded(ids, sentence_bounds, continues)


def _by_document(
    block: list[_Text], sentences: pa.Array, firsts: np.ndarray, tokenizer: WholeTextTokenizer, result: Tokenized
) -> _Encoded:
    """`firsts` has each document's first sentence."""
    ids, sentence_bounds = tokenizer.encode_sentences(sentences, firsts)
    starts, done = np.ones(len(ids) + 1, bool), 0
    for text in block:
        bounds = sentence_bounds[firsts[done : done + len(text.documents) + 1]]
        own = slice(bounds[0], bounds[-1])
        starts[own] = word_starts(ids[own], bounds - bounds[0], text.language, tokenizer)
        done += len(text.documents)
    result.words += int(np.count_nonzero(starts[:-1]))
    while (inside := ~starts[sentence_bounds]).any():  # no row may end inside a word, let alone a character
        sentence_bounds[inside] += 1
    return _Encoded(ids, sentence_bounds, ~starts[:-1])


def _tokenize_block(
    block: list[_Text], tokenizer: Tokenizer, result: Tokenized, counts: np.ndarray, path: Location, sampled: float
) -> tuple[pa.Array, pa.RecordBatch]:
    sentences = pa.concat_arrays([text.sentences for text in block])
    first_sentences = ragged.offsets_of(np.concatenate([text.sentence_counts for text in block]))
    if isinstance(tokenizer, BertStyleTokenizer):
        ids, sentence_bounds, continues = _by_sentence(block, sentences, tokenizer, result)
    else:
        assert isinstance(tokenizer, WholeTextTokenizer)
        ids, sentence_bounds, continues = _by_document(block, sentences, first_sentences, tokenizer, result)
    sentence_lengths = np.diff(sentence_bounds)
    bounds = sentence_bounds[first_sentences]
    filled = np.flatnonzero(np.diff(bounds))
    digests = b"".join(hashlib.sha256(ids[bounds[i] : bounds[i + 1]].data).digest()[:8] for i in filled)
    hashes = np.frombuffer(digests, np.uint64)
    file_indexes = np.repeat([text.file_index for text in block], [len(text.documents) for text in block])
    result.blocks.append(TokenBlock(path, len(result.blocks), file_indexes[filled], np.diff(bounds)[filled], hashes))

    sentence_counts = np.diff(ragged.offsets_of(sentence_lengths > 0)[first_sentences])
    result.sentences += int(sentence_counts.sum())
    result.one_sentence_documents += int(np.count_nonzero(sentence_counts == 1))
    result.read_counts.dropped[NO_TOKEN] += len(sentence_counts) - len(filled)
    for at in range(0, len(ids), _IDS_A_COUNT):
        counts += np.bincount(ids[at : at + _IDS_A_COUNT], minlength=len(tokenizer))
    documents = [document for text in block for document in text.documents]
    for index in filled[hashes < sampled * 2.0**64]:  # by content, so that workers do not matter
        result.sampled_lines.update({paragraph[:_LINE_CHARACTERS] for paragraph in documents[index]})
        result.sampled_documents += 1
    marked = np.left_shift(ids, 1, dtype=marked_dtype(tokenizer))
    marked |= continues
    names = [[name(documents[index]) for index in filled] for name in (id_of, url_of)]
    return ragged.to_arrow(marked, sentence_lengths[sentence_lengths > 0]), pa.record_batch(names, schema=_NAMES)


def tokenize(item: WorkItem, tokenizer: Tokenizer, sampled: float, filters: Sequence[Filter] = ()) -> Tokenized:
    """`sampled` is the share of the documents whose lines are counted."""
    counts = np.zeros(len(tokenizer), np.int64)
    result = Tokenized(item.files[0].source, PackedCounts.of(counts[:0]))
    path = item.scratch / f"tokens-{item.name}.arrow"
    schema = pa.schema({"sentences": pa.list_(pa.from_numpy_dtype(marked_dtype(tokenizer)))})
    with (
        stores.writing(path) as file,
        stores.writing(names_path(path)) as names_file,
        pa.ipc.new_file(file, schema) as writer,
        pa.ipc.new_file(names_file, _NAMES) as names_writer,
    ):
        for block in _blocks(item, filters, result, isinstance(tokenizer, WholeTextTokenizer)):
            sentences, names = _tokenize_block(block, tokenizer, result, counts, path, sampled)
            writer.write_batch(pa.record_batch([sentences], schema=schema))
            names_writer.write_batch(names)
            block.clear()
    result.counts = PackedCounts.of(counts)
    return result
