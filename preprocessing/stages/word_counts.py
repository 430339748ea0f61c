"""Counting the words of a sample of the corpus, as the tokenizer will see them."""

import operator
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bertforge.files import stores
from bertforge.files.stores import Location
from bertforge.preprocessing.corpus.counts import ReadCounts
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.filters.base import Filter
from bertforge.preprocessing.readers.documents import text_of
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.unspaced import LONGEST_WORD, SCRIPTS
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

MOST_WORDS = 1_000_000  # distinct ones that a trainer is given: they set its memory
_BLOCK_CHARACTERS = 1 << 23
_PARTITIONS = 16


@dataclass
class Characters:
    """How many the sampled words have."""

    total: int = 0
    unspaced: int = 0  # in text that needs segmenting
    overlong: int = 0  # in the words that are left out for their length
    overlong_words: int = 0

    def __add__(self, other: "Characters") -> "Characters":
        return Characters(*map(operator.add, astuple(self), astuple(other)))


def _count(texts: list[str], tokenizer: Tokenizer, counts: Counter[str]) -> None:
    for word, count in tokenizer.count_words(pa.array(texts, pa.large_string())):
        counts[word] += count
    texts.clear()


def _measure(words: pa.Array, counts: np.ndarray) -> tuple[np.ndarray, Characters]:
    """Also returns which words are too long."""
    lengths = pc.utf8_length(words).to_numpy()
    is_overlong = lengths > LONGEST_WORD
    in_script = pc.match_substring_regex(words, f"[{SCRIPTS}]").to_numpy(zero_copy_only=False)
    is_ascii = pc.string_is_ascii(words).to_numpy(zero_copy_only=False)  # a long one is a hash or the like
    sizes, is_unspaced = lengths * counts, in_script | (is_overlong & ~is_ascii)
    sums = sizes.sum(), sizes[is_unspaced].sum(), sizes[is_overlong].sum(), counts[is_overlong].sum()
    return is_overlong, Characters(*map(int, sums))


def count_words(
    item: WorkItem, tokenizer: Tokenizer, shares: Sequence[float], filters: Sequence[Filter] = ()
) -> tuple[Location, int, ReadCounts, Characters]:
    """Writes the counts in `shares[source]` of the documents, with a word always in the same record batch."""
    read_counts, counts, held, size = ReadCounts(), Counter[str](), [], 0
    for file, documents in read_counts.read(item, filters):
        for document in documents:
            # By content, so that workers do not matter.
            if zlib.crc32(text := "\n".join(document).encode()) < shares[file.source] * 2**32:
                held += [text_of(document)] if isinstance(tokenizer, WholeTextTokenizer) else document
                size += len(text)
        if size >= _BLOCK_CHARACTERS:
            _count(held, tokenizer, counts)
            size = 0
    _count(held, tokenizer, counts)

    words, path = pa.array(list(counts), pa.string()), item.scratch / f"words-{item.name}.arrow"
    batch = pa.record_batch({"word": words, "count": np.fromiter(counts.values(), np.int64)})
    is_overlong, characters = _measure(words, batch["count"].to_numpy())
    partition_of = np.array([zlib.crc32(word.encode()) % _PARTITIONS for word in counts], np.int64)
    with stores.writing(path) as output, pa.ipc.new_file(output, batch.schema) as writer:
        for partition in range(_PARTITIONS):
            writer.write_batch(batch.filter((partition_of == partition) & ~is_overlong))
    return path, item.files[0].source, read_counts, characters


def commonest_words(files: Sequence[tuple[Location, float]]) -> dict[str, int]:
    """From (file of counts, their weight), a partition at a time. The commonest comes first."""
    kept: list[pa.Table] = []
    for partition in range(_PARTITIONS):
        tables = []
        for path, weight in files:
            with stores.open_to_read(path) as file:
                batch = pa.ipc.open_file(file).get_batch(partition)
            # In whole thousandths, so that the order of the sum does not matter.
            tables.append(pa.table({"word": batch["word"], "count": pc.multiply(batch["count"], round(1000 * weight))}))
        summed = pa.concat_tables(tables).group_by("word").aggregate([("count", "sum")])
        ranked = pa.concat_tables([*kept, summed]).sort_by([("count_sum", "descending"), ("word", "ascending")])
        kept = [ranked[:MOST_WORDS]]
    ranking = zip(kept[0]["word"].to_pylist(), kept[0]["count_sum"].to_pylist(), strict=True)
    return {word: max(count // 1000, 1) for word, count in ranking}
