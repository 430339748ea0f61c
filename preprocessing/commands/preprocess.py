"""`bertforge preprocess`: three Beam stages (tokenize, scatter, gather) from a corpus to shards."""

import hashlib
import json
import logging
import shutil
import time
from dataclasses import asdict, fields, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from bertforge.files import keys, outputs, stores
from bertforge.files.checksums import checked_source
from bertforge.files.errors import UserError
from bertforge.files.locks import exclusive
from bertforge.preprocessing.corpus import splits
from bertforge.preprocessing.corpus.reading_keys import check_reading_keys
from bertforge.preprocessing.corpus.report import CorpusReport, check_usable
from bertforge.preprocessing.corpus.sample import sample_of
from bertforge.preprocessing.corpus.sources import Corpus, find_corpus
from bertforge.preprocessing.corpus.work_items import WorkPlanner
from bertforge.preprocessing.execution import disk, journal, runners
from bertforge.preprocessing.execution.scratch import Scratch, resumable_scratch
from bertforge.preprocessing.filters.base import Filter
from bertforge.preprocessing.filters.chain import chosen_filters
from bertforge.preprocessing.filters.exclude import exclusion_filters
from bertforge.preprocessing.readers.documents import CHAPTER
from bertforge.preprocessing.settings import CorpusSettings, PreprocessSettings
from bertforge.preprocessing.shards.format import (
    MANIFEST,
    SPLITS,
    ShardEntry,
    ShardSet,
    finished_folders,
    write_manifest,
)
from bertforge.preprocessing.stages import scatter
from bertforge.preprocessing.stages.gather import Bucket, gather
from bertforge.preprocessing.stages.near_duplicates import find_near_duplicates
from bertforge.preprocessing.stages.pipeline import Stages
from bertforge.preprocessing.stages.tokenize import tokenize
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

log = logging.getLogger(__name__)

REPORT = "report.txt"
_SAMPLED_BYTES = 1 << 24  # of text, in which repeated lines are counted
_CHAPTER_A_TOKEN = 12  # characters: in English, a document then makes about three rows


def _filters(settings: PreprocessSettings) -> list[Filter]:
    return [*chosen_filters(settings), *exclusion_filters(settings)]


def _content_settings(settings: PreprocessSettings, corpus: Corpus, seq_len: int) -> dict[str, Any]:
    """What decides the rows. How the files were read, and the tokenizer, show in their own fingerprints."""
    left_out = {field.name for field in fields(CorpusSettings)} | {
        "tokenizer",
        "check_disk",
        "exclude",
        "exclude_ngram",
    }
    left_out |= {"near"} if settings.dedup != "near" else set()
    left_out |= {"sample_mb"} if settings.sample_mb is None else set()
    content = {name: value for name, value in asdict(settings).items() if name not in left_out} | {"seq_len": seq_len}
    if filters := _filters(settings):
        content["filters"] = {one.name: one.settings for one in filters}
    return content | (
        {"weights": dict(zip(corpus.source_names, corpus.weights, strict=True))} if corpus.weights else {}
    )


def _identity(settings: PreprocessSettings, corpus: Corpus, tokenizer: Tokenizer) -> str:
    """Equal for two starts of a job only if the second can use the first's temporary files."""
    described = [
        (str(stores.canonical(one.path)), one.source, one.size, one.version, str(one.options)) for one in corpus.files
    ]
    content = [_content_settings(settings, corpus, seq_len) for seq_len in settings.seq_len]
    parts = [described, content, tokenizer.fingerprint, metadata.version("bertforge"), journal.FORMAT_VERSION]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _different_job(out: Path, difference: str) -> UserError:
    return UserError(f"out={out} holds the shards of a different job: {difference}. Choose another out, or delete it.")


def _finished_sets(out: Path, settings: PreprocessSettings, corpus: Corpus, tokenizer: Tokenizer) -> list[ShardSet]:
    """What this same job has already written to `out`. Anything else there is an error."""
    finished = [ShardSet(folder) for folder in finished_folders(out)]
    interrupted = (out / outputs.PARTIAL).exists()
    if not finished and not (
        interrupted and set(outputs.visible_entries(out)) <= {*SPLITS, "tokenizer", "dropped", REPORT}
    ):
        outputs.require_empty(out)
    for found in finished:
        if found.seq_len not in settings.seq_len or found.folder != _folder_of(out, found.seq_len, settings):
            lengths = [one.seq_len for one in finished]
            raise _different_job(out, f"seq_len is {lengths} there and {settings.seq_len} here")
        if difference := keys.differences(found.settings, _content_settings(settings, corpus, found.seq_len)):
            raise _different_job(out, difference)
        if found.tokenizer.fingerprint != tokenizer.fingerprint:
            raise _different_job(out, "they were made with another tokenizer")
    return finished


def _folder_of(out: Path, seq_len: int, settings: PreprocessSettings) -> Path:
    return out if len(settings.seq_len) == 1 else out / str(seq_len)


def _read(
    corpus: Corpus, settings: PreprocessSettings, tokenizer: Tokenizer, stages: Stages, scratch: Scratch
) -> CorpusReport:
    work = partial(
        tokenize, tokenizer=tokenizer, sampled=_SAMPLED_BYTES / corpus.text_size(), filters=_filters(settings)
    )
    parts = stages.run_waves("tokenize", work, WorkPlanner(corpus, scratch.workers, scratch.work).waves, corpus.size)
    blocks = [block for part in parts for block in part.blocks]
    for fault in [fault for part in parts for fault in part.read_counts.faults][:10]:
        log.warning("skipped: %s", fault)
    if not any(len(block.lengths) for block in blocks):
        raise corpus.no_text_error()
    clusters = None
    if settings.dedup == "near":
        clusters = find_near_duplicates(blocks, tokenizer, settings, scratch.work, scratch.workers, stages.run)
    table = splits.assign_documents(blocks, corpus, settings, clusters)
    check_usable(table, corpus, settings)
    return CorpusReport(corpus, settings, tokenizer, parts, table, splits.source_repeats(table, corpus))


def _write_shards(read: CorpusReport, stages: Stages, scratch: Scratch) -> dict[int, dict[str, list[ShardEntry]]]:
    """Fills SEQ_LEN/SPLIT/ in `scratch.built`, and lists the shards by length and split."""
    settings, blocks = read.settings, [block for part in read.parts for block in part.blocks]
    passes = scatter.plan_passes(read.table, settings, read.tokenizer.template)
    document_ranges = scatter.plan_ranges(blocks, read.table, read.repeats, scratch.workers, scratch.work)
    work = partial(scatter.scatter, passes=passes, repeats=read.repeats, settings=settings, scratch=scratch.work)
    files, offsets = zip(*stages.run("scatter", work, document_ranges), strict=True)
    for path in scratch.work.glob("tokens-*"):
        path.unlink()

    entries: dict[int, dict[str, list[ShardEntry]]] = {}
    for seq_len in settings.seq_len:
        entries[seq_len] = {split: [] for split in SPLITS}
        for split in SPLITS:
            (scratch.built / str(seq_len) / split).mkdir(parents=True, exist_ok=True)
    table, buckets = np.stack(offsets), []
    for one in passes:
        for number in range(one.buckets):
            shard = scratch.built / f"{one.seq_len}/{SPLITS[one.split]}/{one.number:03}-{number:05}.arrow"
            buckets.append(Bucket(one, number, table[:, one.first_bucket + number :][:, :2], shard))
    write = partial(gather, files=list(files), settings=settings, tokenizer=read.tokenizer)
    written = stages.run("gather", write, ((int(np.diff(bucket.extents).sum()), bucket) for bucket in buckets))
    for bucket, entry in zip(buckets, written, strict=True):
        entries[bucket.of.seq_len][SPLITS[bucket.of.split]].append(entry)
    return entries


def _publish(built: Path, target: Path) -> None:
    if not target.exists():
        built.rename(target)
        return
    for name in (*SPLITS, "tokenizer", MANIFEST):  # the manifest last: it marks the set as finished
        shutil.rmtree(target / name, ignore_errors=True)
        (built / name).rename(target / name)


def _build(corpus: Corpus, settings: PreprocessSettings, tokenizer: Tokenizer, out: Path) -> None:
    started, finished = time.monotonic(), _finished_sets(out, settings, corpus, tokenizer)
    identity, workers = _identity(settings, corpus, tokenizer), runners.worker_count(settings)
    with resumable_scratch(out, settings.scratch, identity, workers) as scratch:
        if not (finished or (scratch.work / "tokenize/complete").exists()):
            log.info(disk.check_disk(disk.estimate_tokens(corpus, tokenizer), settings, tokenizer, scratch))
        with runners.open_runner(settings, scratch.work) as runner:
            stages = Stages(runner, scratch.work)
            read = _read(corpus, settings, tokenizer, stages, scratch)
            if any(found.manifest["corpus"]["fingerprint"] != read.table.fingerprint for found in finished):
                raise _different_job(out, "they were made from other text")
            if len(finished) == len(settings.seq_len):
                log.info("%s already holds these shards", out)
                return
            lines, warnings = read.lines(), read.warnings()
            log.info("\n".join(lines))
            for warning in warnings:
                log.warning(warning)
            for name, text in read.dropped_samples().items():
                stores.make_folder(out / "dropped")
                stores.write_bytes(out / "dropped" / name, text.encode())
            disk.check_disk(read.table.tokens(splits.TRAIN), settings, tokenizer, scratch)
            written = _write_shards(read, stages, scratch)

        scratch.forget()
        lines += [*(f"warning: {warning}" for warning in warnings), "", "every file:", *read.read_counts.file_lines()]
        outputs.write_text(out / REPORT, "\n".join([*lines, ""]))
        for seq_len, entries in written.items():
            built, target = scratch.built / str(seq_len), _folder_of(out, seq_len, settings)
            for unfinished in built.glob(f"*/.*{outputs.PARTIAL}"):  # a killed worker's
                unfinished.unlink()
            tokenizer.save(built / "tokenizer")
            content = _content_settings(settings, corpus, seq_len)
            write_manifest(built, content, tokenizer, read.statistics(), entries)
            if all(found.folder != target for found in finished):
                _publish(built, target)
            rows = (sum(entry.rows for entry in entries[split]) for split in SPLITS)
            log.info("wrote {:,} training and {:,} validation rows to {}".format(*rows, target))
    megabytes, seconds = corpus.size / 1e6, time.monotonic() - started
    log.info("%.1f MB of input in %.0f s: %.2f MB/s", megabytes, seconds, megabytes / seconds)


def _with_long_chapters(corpus: Corpus, seq_len: int) -> Corpus:
    """No row spans two documents, so a book that is cut at the usual length would give no long rows."""
    chapter = max(CHAPTER, _CHAPTER_A_TOKEN * seq_len)
    files = [replace(file, options=replace(file.options, chapter=chapter)) for file in corpus.files]
    return replace(corpus, files=files)


def run(settings: PreprocessSettings) -> None:
    if len(set(settings.seq_len)) < len(settings.seq_len):
        raise UserError(f"seq_len={settings.seq_len} names a length twice. Give each once.")
    out = Path(settings.out).expanduser()
    outputs.visible_entries(out)
    runners.check_runner(settings)
    check_reading_keys(corpus := find_corpus(settings))
    if settings.sample_mb:
        corpus = sample_of(corpus, settings.sample_mb)
    tokenizer = load_tokenizer(checked_source(settings.tokenizer, "tokenizer"))
    keeps_spaces = isinstance(tokenizer, WholeTextTokenizer)
    settings = replace(settings, pairs=settings.pairs or ("none" if keeps_spaces else "nsp"))
    if keeps_spaces:
        corpus = _with_long_chapters(corpus, max(settings.seq_len))
    with exclusive(out):
        _build(corpus, settings, tokenizer, out)
