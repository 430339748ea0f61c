"""Counting the words of a sample of the corpus, as the tokenizer will see them."""

import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import pre_tokenizers

from bertforge.files.outputs import new_file
from bertforge.files.processes import process_name
from bertforge.preprocessing.corpus.counts import ReadCounts
from bertforge.preprocessing.corpus.work_items import WorkItem
from bertforge.preprocessing.tokenizer.encoding import Tokenizer, Words

MOST_WORDS = 1_000_000  # distinct ones that a trainer is given: they set its memory
_LONGEST_WORD = 100  # characters; WordPiece takes a longer one as unknown
_BLOCK_CHARACTERS = 1 << 23
_PARTITIONS = 16


def words_of(text: str, tokenizer: Tokenizer) -> list[str]:
    normalized = tokenizer.backend.normalizer.normalize_str(text)
    return [word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(normalized)]


def _count(paragraphs: list[str], tokenizer: Tokenizer, counts: Counter[str]) -> None:
    words = Words(pa.array(paragraphs, pa.large_string()))
    word_counts = np.bincount(words.which, minlength=len(words.distinct))
    parts = pc.split_pattern(tokenizer.spaced(words.distinct), " ")
    table = pa.table({"part": parts.values, "count": np.repeat(word_counts, np.diff(parts.offsets.to_numpy()))})
    summed = table.group_by("part", use_threads=False).aggregate([("count", "sum")])
    for part, count in zip(summed["part"].to_pylist(), summed["count_sum"].to_pylist(), strict=True):
        for word in [part] if part.isascii() and part.isalnum() else words_of(part, tokenizer):
            if len(word) <= _LONGEST_WORD:
                counts[word] += count
    paragraphs.clear()


def count_words(item: WorkItem, tokenizer: Tokenizer, shares: Sequence[float]) -> tuple[Path, int, ReadCounts]:
    """Writes the counts in `shares[source]` of the documents, with a word always in the same record batch."""
    read_counts, counts, held, size = ReadCounts(), Counter[str](), [], 0
    for file, documents in read_counts.read(item):
        for document in documents:
            # By content, so that workers do not matter.
            if zlib.crc32(text := "\n".join(document).encode()) < shares[file.source] * 2**32:
                held += document
                size += len(text)
        if size >= _BLOCK_CHARACTERS:
            _count(held, tokenizer, counts)
            size = 0
    _count(held, tokenizer, counts)

    words, path = pa.array(list(counts), pa.string()), item.scratch / f"words-{item.name}.arrow"
    batch = pa.record_batch({"word": words, "count": np.fromiter(counts.values(), np.int64)})
    partition_of = np.array([zlib.crc32(word.encode()) % _PARTITIONS for word in counts], np.int64)
    with new_file(path, process_name()) as temporary, pa.ipc.new_file(str(temporary), batch.schema) as writer:
        for partition in range(_PARTITIONS):
            writer.write_batch(batch.filter(partition_of == partition))
    return path, item.files[0].source, read_counts


def commonest_words(files: Sequence[tuple[Path, float]]) -> dict[str, int]:
    """From (file of counts, their weight), a partition at a time. The commonest comes first."""
    kept: list[pa.Table] = []
    for partition in range(_PARTITIONS):
        tables = []
        for path, weight in files:
            with pa.OSFile(str(path)) as file:
                batch = pa.ipc.open_file(file).get_batch(partition)
            # In whole thousandths, so that the order of the sum does not matter.
            tables.append(pa.table({"word": batch["word"], "count": pc.multiply(batch["count"], round(1000 * weight))}))
        summed = pa.concat_tables(tables).group_by("word").aggregate([("count", "sum")])
        ranked = pa.concat_tables([*kept, summed]).sort_by([("count_sum", "descending"), ("word", "ascending")])
        kept = [ranked[:MOST_WORDS]]
    ranking = zip(kept[0]["word"].to_pylist(), kept[0]["count_sum"].to_pylist(), strict=True)
    return {word: max(count // 1000, 1) for word, count in ranking}
