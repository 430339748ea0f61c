"""The files of `out/dropped`: for each reason, a few of the documents that it dropped, as JSON lines."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from bertforge.files.tables.records import whole_characters
from bertforge.preprocessing import ragged
from bertforge.preprocessing.corpus import token_files
from bertforge.preprocessing.corpus.counts import ReadCounts, TokenBlock, file_names
from bertforge.preprocessing.corpus.rejects import (
    CHARACTERS_SHOWN,
    DOCUMENTS_SHOWN,
    READING_THREADS,
    Example,
    Rule,
    fetch_rejects,
)
from bertforge.preprocessing.corpus.sources import Corpus
from bertforge.preprocessing.corpus.splits import DocumentTable
from bertforge.preprocessing.filters.applying import FilterCounts
from bertforge.preprocessing.report.funnel import DUPLICATE_KINDS, DUPLICATES
from bertforge.preprocessing.tokenizer.encoding import Tokenizer

_LONGEST_NAME = 80
Pair = tuple[Example, Example]  # a duplicate, and the document that it repeats


def _chosen(blocks: Sequence[TokenBlock], starts: np.ndarray, is_dropped: np.ndarray) -> list[int]:
    """Indexes into the table, of the first dropped document with each of the lowest hashes."""
    hashes, indexes = np.zeros(0, np.uint64), np.zeros(0, np.int64)
    for block, start in zip(blocks, starts, strict=False):
        if len(own := np.flatnonzero(is_dropped[start : start + len(block.hashes)])):
            hashes, indexes = np.append(hashes, block.hashes[own]), np.append(indexes, start + own)
            lowest = np.unique(hashes, return_index=True)[1][:DOCUMENTS_SHOWN]
            hashes, indexes = hashes[lowest], indexes[lowest]
    return sorted(indexes.tolist())


def _decoded(
    blocks: Sequence[TokenBlock], starts: np.ndarray, wanted: set[int], tokenizer: Tokenizer
) -> dict[int, Example]:
    """By index into the table. Each block is read once."""
    by_block: dict[int, list[int]] = defaultdict(list)
    for index in wanted:
        by_block[int(np.searchsorted(starts, index, side="right")) - 1].append(index)

    def decode(number: int) -> dict[int, Example]:
        block, examples = blocks[number], {}
        marked, names = (
            token_files.read_block(block.path, block.batch)[0],
            token_files.read_names(block.path, block.batch),
        )
        bounds = ragged.offsets_of(block.lengths)
        for index in by_block[number]:
            at = index - int(starts[number])
            ids = marked[bounds[at] : bounds[at + 1]] >> 1
            text = tokenizer.decode(ids[: 4 * CHARACTERS_SHOWN].tolist())  # a character is at most four byte tokens
            own_id, url = (names[name][at].as_py() or "" for name in ("id", "url"))
            is_cut = len(text) > CHARACTERS_SHOWN or len(ids) > 4 * CHARACTERS_SHOWN
            examples[index] = Example(int(block.file_indexes[at]), own_id, url, "", "", text[:CHARACTERS_SHOWN], is_cut)
        return examples

    with ThreadPoolExecutor(READING_THREADS) as pool:
        return {index: example for found in pool.map(decode, by_block) for index, example in found.items()}


def _duplicates(blocks: Sequence[TokenBlock], table: DocumentTable, tokenizer: Tokenizer) -> dict[str, list[Pair]]:
    """By their kind."""
    starts = ragged.offsets_of(np.array([len(block.lengths) for block in blocks]))
    chosen = {kind: _chosen(blocks, starts, table.splits == split) for split, kind in DUPLICATE_KINDS.items()}
    kept = {index: _kept(table, index) for own in chosen.values() for index in own}
    examples = _decoded(blocks, starts, {*kept, *kept.values()}, tokenizer)
    return {kind: [(examples[index], examples[kept[index]]) for index in own] for kind, own in chosen.items() if own}


def _kept(table: DocumentTable, index: int) -> int:
    """An exact copy's original may itself be a near duplicate."""
    while table.originals[index] != index:
        index = int(table.originals[index])
    return index


def _file_name(rule: Rule, taken: dict[str, str]) -> str:
    """Safe on any file system and in any store, whatever a user's filter and its reasons are called."""
    parts = (re.sub(r" \([\w.]+\)$", "", part) for part in rule)  # a rule's reason ends with its key
    step, reason = ("-".join(re.findall("[a-z0-9]+", part.lower())) or "unnamed" for part in parts)
    stem = f"{step[-_LONGEST_NAME // 2 :]}-{reason}"[:_LONGEST_NAME].strip("-")
    name, number = f"{stem}.jsonl", 1
    while name in taken:
        name = f"{stem}_{(number := number + 1)}.jsonl"
    return name


def dropped_files(
    corpus: Corpus, counts: ReadCounts, blocks: Sequence[TokenBlock], table: DocumentTable, tokenizer: Tokenizer
) -> dict[str, str]:
    """Their texts, by name."""
    names = file_names(corpus)

    def place(example: Example) -> dict[str, Any]:
        source = corpus.source_names[corpus.files[example.file].source]
        return {"source": source, "file": names[example.file], "id": example.id, "url": example.url}

    def record(step: str, example: Example) -> dict[str, Any]:
        why = {"step": step, "reason": example.reason, "detail": example.detail}
        return place(example) | why | {"text": example.text, "cut": example.is_cut}

    filtered = FilterCounts.sum(own.filtered for own in counts.sources.values())
    samples = [
        (rule, [record(rule[0], example) for example in examples])
        for rule, examples in sorted(fetch_rejects(counts.rejects, filtered).items())
    ]
    for kind, pairs in _duplicates(blocks, table, tokenizer).items():
        records = []
        for copy, original in pairs:
            own_text = {"text": original.text} if original.text != copy.text else {}
            records.append(record(DUPLICATES, copy._replace(reason=kind)) | {"kept": place(original) | own_text})
        samples.append(((DUPLICATES, kind), records))

    files: dict[str, str] = {}
    for rule, records in samples:
        text = "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in records)
        # Some readers take these three for line ends.
        text = re.sub("[\x85\u2028\u2029]", lambda mark: f"\\u{ord(mark[0]):04x}", text)
        files[_file_name(rule, files)] = whole_characters(text)
    return files
