"""Each stage's plan, made from what the stages before it have returned."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bertforge.files import stores
from bertforge.preprocessing.corpus import splits
from bertforge.preprocessing.corpus.counts import ReadCounts, TokenBlock
from bertforge.preprocessing.corpus.work_items import CHUNKS, Task, WorkPlanner
from bertforge.preprocessing.execution import disk
from bertforge.preprocessing.execution.plans import NOTHING_TO_DO, Plan
from bertforge.preprocessing.pipeline import output
from bertforge.preprocessing.pipeline.job import Job
from bertforge.preprocessing.pipeline.output import Summary
from bertforge.preprocessing.report.corpus_report import CorpusReport, check_usable
from bertforge.preprocessing.report.funnel import check_filters_left_text
from bertforge.preprocessing.shards.format import SPLITS, ShardEntry
from bertforge.preprocessing.stages import scatter
from bertforge.preprocessing.stages.gather import Bucket, gather
from bertforge.preprocessing.stages.near_duplicates import NearSearch
from bertforge.preprocessing.stages.tokenize import tokenize

log = logging.getLogger(__name__)

_SAMPLED_BYTES = 1 << 24  # of text, in which repeated lines are counted
_FAULTS_SHOWN = 10
NEAR_STAGES = ("sketch", "match", "screen")


def _plan_tokenize(job: Job) -> Plan:
    request, corpus = job.request, job.corpus
    if not job.finished:
        tokens = disk.estimate_tokens(corpus, request.tokenizer, request.filters)
        log.info(disk.check_disk(tokens, request.settings, request.tokenizer, job.scratch))
    sampled = _SAMPLED_BYTES / corpus.text_size()
    work = partial(tokenize, tokenizer=request.tokenizer, sampled=sampled, filters=request.filters)
    return Plan.of_corpus(work, WorkPlanner(corpus, job.scratch.workers, job.scratch.work))


def _check_filters(job: Job) -> None:
    counts = ReadCounts.sum((part.read_counts for part in job.results("tokenize")), job.corpus)
    check_filters_left_text(job.corpus, counts)


def _blocks(job: Job) -> list[TokenBlock]:
    blocks = [block for part in job.results("tokenize") for block in part.blocks]
    if not any(len(block.lengths) for block in blocks):
        _check_filters(job)
        raise job.corpus.no_text_error()
    return blocks


def _search(job: Job) -> NearSearch:
    request, scratch = job.request, job.scratch
    return NearSearch(_blocks(job), job.corpus, request.tokenizer, request.settings, scratch.work, scratch.workers)


def _plan_sketch(job: Job) -> Plan:
    search = _search(job)
    return Plan.of_items(search.sketch, search.plan_sketches())


def _plan_match(job: Job) -> Plan:
    search = _search(job)
    return Plan.of_items(search.match, search.plan_matches(job.results("sketch")))


def _plan_screen(job: Job) -> Plan:
    search = _search(job)
    return Plan.of_items(search.screen, search.plan_screening(job.results("sketch"), job.results("match")))


def _report(job: Job) -> CorpusReport:
    settings, corpus, parts = job.request.settings, job.corpus, job.results("tokenize")
    for fault in [fault for part in parts for fault in part.read_counts.faults][:_FAULTS_SHOWN]:
        log.warning("skipped: %s", fault)
    _check_filters(job)
    clusters = _search(job).clusters(job.results("screen")) if settings.dedup == "near" else None
    table = splits.assign_documents(_blocks(job), corpus, settings, clusters)
    check_usable(table, corpus, settings)
    if set(job.finished.values()) - {table.fingerprint}:
        raise output.different_job(job.request.out, "they were made from other text")
    tokenizer, repeats = job.request.tokenizer, splits.source_repeats(table, corpus)
    bytes_needed = partial(disk.bytes_needed, settings=settings, tokenizer=tokenizer)
    return CorpusReport(corpus, settings, tokenizer, parts, table, repeats, job.request.filters, bytes_needed)


def _summarize(report: CorpusReport) -> Summary:
    lines, warnings = report.lines(), report.warnings()
    log.info("\n".join(lines))
    for warning in warnings:
        log.warning(warning)
    lines += [*(f"warning: {warning}" for warning in warnings), "", "every file:", *report.read_counts.file_lines()]
    return Summary("\n".join([*lines, ""]), report.statistics(), report.dropped_samples())


def _is_all_finished(job: Job) -> bool:
    return len(job.finished) == len(job.request.settings.seq_len)


def _plan_scatter(job: Job) -> Plan:
    stores.remove_tree(job.scratch.work / CHUNKS)
    report, settings, tokenizer, scratch = _report(job), job.request.settings, job.request.tokenizer, job.scratch
    if _is_all_finished(job):
        return NOTHING_TO_DO
    passes = scatter.plan_passes(report.table, settings, tokenizer.template)
    # Kept, as the token files that it comes from will be gone.
    job.journal("summary").keep((_summarize(report), passes))
    disk.check_disk(report.table.tokens(splits.TRAIN), settings, tokenizer, scratch)
    work = partial(scatter.scatter, passes=passes, repeats=report.repeats, settings=settings, scratch=scratch.work)
    items = scatter.plan_ranges(_blocks(job), report.table, report.repeats, scratch.workers, scratch.work, passes)
    return Plan.of_items(work, items)


def _with_length(write: Callable[[Bucket], ShardEntry], bucket: Bucket) -> tuple[int, int, ShardEntry]:
    return bucket.of.seq_len, bucket.of.split, write(bucket)


def _plan_gather(job: Job) -> Plan:
    scattered, scratch = job.results("scatter"), job.scratch.work
    if _is_all_finished(job):
        return NOTHING_TO_DO
    stores.remove(*(scratch / name for name in stores.names_in(scratch) if name.startswith("tokens-")))
    ((_, passes),) = job.results("summary")
    files, offsets = zip(*scattered, strict=True)
    table, tasks = np.stack(offsets), []
    for seq_len in set(job.request.settings.seq_len) - set(job.finished):
        for split in SPLITS:
            stores.make_folder(output.building_folder(job, seq_len) / split)
    for one in (one for one in passes if one.seq_len not in job.finished):
        folder = output.building_folder(job, one.seq_len) / SPLITS[one.split]
        for number in range(one.buckets):
            extents = table[:, one.first_bucket + number :][:, :2]
            bucket = Bucket(one, number, extents, folder / f"{one.number:03}-{number:05}.arrow")
            tasks.append(Task((one.first_bucket + number,), int(np.diff(extents).sum()), bucket))
    write = partial(gather, files=list(files), settings=job.request.settings, tokenizer=job.request.tokenizer)
    return Plan(partial(_with_length, write), tasks)


PLANS: dict[str, Callable[[Job], Plan]] = {
    "tokenize": _plan_tokenize,
    "sketch": _plan_sketch,
    "match": _plan_match,
    "screen": _plan_screen,
    "scatter": _plan_scatter,
    "gather": _plan_gather,
}


def stages_of(job: Job) -> list[str]:
    return [stage for stage in PLANS if job.request.settings.dedup == "near" or stage not in NEAR_STAGES]


def finish(job: Job) -> bool:
    """Publishes the shards, and removes the temporary files. False if `out` held the shards already."""
    written = job.results("gather")
    shards: dict[int, dict[str, list[Any]]] = {
        seq_len: {split: [] for split in SPLITS}
        for seq_len in job.request.settings.seq_len
        if seq_len not in job.finished
    }
    for seq_len, split, entry in written:
        if seq_len in shards:
            shards[seq_len][SPLITS[split]].append(entry)
    if shards:
        ((summary, _),) = job.results("summary")
        output.publish(job, summary, shards)
    else:
        log.info("%s already holds these shards", job.request.out)
    job.scratch.remove()
    for seq_len, entries in shards.items():
        rows = (sum(entry.rows for entry in entries[split]) for split in SPLITS)
        target = output.set_folder(job.request, seq_len)
        log.info("wrote {:,} training and {:,} validation rows to {}".format(*rows, target))
    return bool(shards)
