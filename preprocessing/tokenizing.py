"""The first stage of `preprocess`: documents to sentences to ids, in blocks that bound a worker's memory."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import sentencex

from bertforge.preprocessing import corpus, ragged
from bertforge.preprocessing.readers.documents import Document
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.tokenizer import Tokenizer

_BLOCK_CHARACTERS = 1 << 24


@dataclass
class TokenBlock:
    """One record batch of tokenized documents on disk, with what the job must know of each document."""

    path: Path
    batch: int
    file_indexes: np.ndarray
    lengths: np.ndarray
    hashes: np.ndarray

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """(all ids, every sentence's length)"""
        batch = pa.ipc.open_file(pa.memory_map(str(self.path))).get_batch(self.batch)
        return ragged.from_arrow(batch["sentences"])


@dataclass
class Tokenized:
    blocks: list[TokenBlock]
    kinds: Counter[str]
    counts: np.ndarray  # by id
    sentences: int = 0


def _blocks(documents: Iterable[tuple[int, Document]]) -> Iterator[list[tuple[int, Document]]]:
    block, size = [], 0
    for file_index, document in documents:
        block.append((file_index, document))
        size += sum(map(len, document))
        if size >= _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block


def split_sentences(document: Document, language: str) -> list[str]:
    sentences: list[str] = []
    for paragraph in document:
        for index, sentence in enumerate(sentencex.segment(language, paragraph)):
            # A cut between two letters or digits would change the tokens, and is no sentence end anyway.
            if index and sentence[:1].isalnum() and sentences[-1][-1:].isalnum():
                sentences[-1] += sentence
            else:
                sentences.append(sentence)
    return sentences


def tokenize(spans: list[corpus.Span], settings: PreprocessSettings, tokenizer: Tokenizer, scratch: Path) -> Tokenized:
    result = Tokenized([], Counter(), np.zeros(len(tokenizer), np.int64))
    path = scratch / f"tokens-{spans[0].file_index}-{spans[0].start}.arrow"
    schema = pa.schema({"sentences": pa.list_(pa.from_numpy_dtype(tokenizer.dtype))})
    documents = ((span.file_index, text) for span in spans for text in corpus.read_span(span, settings, result.kinds))
    with pa.ipc.new_file(str(path), schema) as writer:
        for block in _blocks(documents):
            split = [split_sentences(document, settings.language) for _, document in block]
            ids, sentence_lengths = tokenizer.encode([sentence for document in split for sentence in document])
            bounds = ragged.offsets_of(sentence_lengths)[ragged.offsets_of(np.fromiter(map(len, split), np.int64))]
            filled = np.flatnonzero(np.diff(bounds))
            digests = b"".join(hashlib.sha256(ids[bounds[i] : bounds[i + 1]].data).digest()[:8] for i in filled)
            file_indexes = np.array([file_index for file_index, _ in block])[filled]
            sentence_lengths = sentence_lengths[sentence_lengths > 0]

            writer.write_batch(pa.record_batch([ragged.to_arrow(ids, sentence_lengths)], schema=schema))
            hashes = np.frombuffer(digests, np.uint64)
            result.blocks.append(TokenBlock(path, len(result.blocks), file_indexes, np.diff(bounds)[filled], hashes))
            result.sentences += len(sentence_lengths)
            result.counts += np.bincount(ids, minlength=len(tokenizer))
    return result
