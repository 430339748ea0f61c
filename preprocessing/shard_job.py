"""`bertforge preprocess`: three Beam stages (tokenize, scatter, gather) from a corpus to shards."""

import logging
import shutil
from collections import Counter
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bertforge.files import keys, outputs
from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.locks import exclusive
from bertforge.files.processes import usable_cores
from bertforge.preprocessing import corpus, shards, shuffle, splits
from bertforge.preprocessing.beam_stage import run_stage
from bertforge.preprocessing.settings import CorpusSettings, PreprocessSettings
from bertforge.preprocessing.tokenizer import Tokenizer, load_tokenizer
from bertforge.preprocessing.tokenizing import TokenBlock, Tokenized, tokenize

log = logging.getLogger(__name__)

_WORRYING_UNKNOWN_SHARE = 0.02


def _content_settings(settings: PreprocessSettings, seq_len: int) -> dict[str, Any]:
    """What decides the rows. How the files were read, and the tokenizer, show in their own fingerprints."""
    left_out = {field.name for field in fields(CorpusSettings)} | {"tokenizer"}
    return {name: value for name, value in asdict(settings).items() if name not in left_out} | {"seq_len": seq_len}


def _different_job(out: Path, difference: str) -> UserError:
    return UserError(f"out={out} holds the shards of a different job: {difference}. Choose another out, or delete it.")


def _finished_sets(out: Path, settings: PreprocessSettings, tokenizer: Tokenizer) -> list[shards.ShardSet]:
    """What this same job has already written to `out`. Anything else there is an error."""
    finished = [shards.ShardSet(folder) for folder in shards.finished_folders(out)]
    interrupted = (out / outputs.PARTIAL).exists()
    if not finished and not (interrupted and set(outputs.visible_entries(out)) <= {*shards.SPLITS, "tokenizer"}):
        outputs.require_empty(out)
    for found in finished:
        if found.seq_len not in settings.seq_len or found.folder != _folder_of(out, found.seq_len, settings):
            lengths = [one.seq_len for one in finished]
            raise _different_job(out, f"seq_len is {lengths} there and {settings.seq_len} here")
        if difference := keys.differences(found.settings, _content_settings(settings, found.seq_len)):
            raise _different_job(out, difference)
        if found.tokenizer.fingerprint != tokenizer.fingerprint:
            raise _different_job(out, "they were made with another tokenizer")
    return finished


def _folder_of(out: Path, seq_len: int, settings: PreprocessSettings) -> Path:
    return out if len(settings.seq_len) == 1 else out / str(seq_len)


def _describe_corpus(
    read: list[Tokenized], table: splits.DocumentTable, settings: PreprocessSettings, tokenizer: Tokenizer
) -> dict[str, Any]:
    usable = int(np.count_nonzero((table.fates == splits.TRAIN) & (table.lengths > 1)))
    if usable < splits.documents_needed(settings) and settings.pairs != "none":
        raise UserError(
            f"input={','.join(settings.input)} gives {usable} distinct document{'' if usable == 1 else 's'} of two "
            f"tokens or more, too few for pairs={settings.pairs}, which needs {splits.documents_needed(settings)}. "
            "Add text, set format= if its documents were not told apart, or use pairs=none."
        )
    counts = np.sum([part.counts for part in read], axis=0)
    tokens, unknown = int(counts.sum()), int(counts[tokenizer.unk])
    ordinary = counts[tokenizer.is_ordinary & (counts > 0)]
    if not len(ordinary):
        raise UserError(
            f"tokenizer={settings.tokenizer} knows no word of this corpus. Make one with `bertforge vocab`."
        )
    if unknown > _WORRYING_UNKNOWN_SHARE * tokens:
        log.warning("%.1f%% of the tokens are [UNK]: is this the right tokenizer?", 100 * unknown / tokens)
    if not table.count(splits.VALIDATION) and settings.validation_share and settings.validation_tokens:
        log.warning("the corpus is too small to hold documents out, so validation is empty; raise validation_share")
    return {
        "fingerprint": table.fingerprint,
        "documents": len(table.ids),
        "duplicate_documents": table.count(splits.DUPLICATE),
        "validation_documents": table.count(splits.VALIDATION),
        "sentences": sum(part.sentences for part in read),
        "tokens": tokens,
        "unknown_tokens": unknown,
        "unigram_loss": round(float(ordinary @ np.log(ordinary.sum() / ordinary) / ordinary.sum()), 4),
        "train_tokens": table.tokens(splits.TRAIN),
        "validation_tokens": table.tokens(splits.VALIDATION),
    }


def _write_shards(
    blocks: list[TokenBlock],
    table: splits.DocumentTable,
    settings: PreprocessSettings,
    tokenizer: Tokenizer,
    workers: int,
    scratch: Path,
) -> dict[int, dict[str, list[shards.ShardEntry]]]:
    """Fills scratch/SEQ_LEN/SPLIT/, and lists the shards by length and split."""
    passes = shuffle.plan_passes(table, settings)
    edges = np.cumsum([len(block.lengths) for block in blocks])[:-1]
    labelled = list(zip(blocks, np.split(table.ids, edges), np.split(table.fates, edges), strict=True))
    scatter = partial(shuffle.scatter, passes=passes, settings=settings, words=tokenizer.starts_word)
    sources = run_stage("scatter", scatter, labelled, workers, scratch)
    for path in {block.path for block in blocks}:
        path.unlink()

    entries: dict[int, dict[str, list[shards.ShardEntry]]] = {}
    for seq_len in settings.seq_len:
        entries[seq_len] = {split: [] for split in shards.SPLITS}
        for split in shards.SPLITS:
            (scratch / str(seq_len) / split).mkdir(parents=True)
    buckets = [
        (one, bucket, scratch / f"{one.seq_len}/{shards.SPLITS[one.fate]}/{one.number:03}-{bucket:05}.arrow")
        for one in passes
        for bucket in range(one.buckets)
    ]
    gather = partial(shuffle.gather, sources=sources, settings=settings, tokenizer=tokenizer)
    for (one, _, _), entry in zip(buckets, run_stage("gather", gather, buckets, workers, scratch), strict=True):
        entries[one.seq_len][shards.SPLITS[one.fate]].append(entry)
    return entries


def _publish(built: Path, target: Path) -> None:
    if not target.exists():
        built.rename(target)
        return
    for name in (*shards.SPLITS, "tokenizer", shards.MANIFEST):  # the manifest last: it marks the set as finished
        shutil.rmtree(target / name, ignore_errors=True)
        (built / name).rename(target / name)


def _build(files: list[Path], settings: PreprocessSettings, tokenizer: Tokenizer, out: Path) -> None:
    finished = _finished_sets(out, settings, tokenizer)
    scratch = out / outputs.PARTIAL
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    workers = settings.workers or usable_cores()
    try:
        work = partial(tokenize, settings=settings, tokenizer=tokenizer, scratch=scratch)
        read = run_stage("tokenize", work, corpus.divide(files, workers), workers, scratch)
        corpus.report_kinds(sum((part.kinds for part in read), Counter()))
        blocks = [block for part in read for block in part.blocks]
        if not any(len(block.lengths) for block in blocks):
            raise corpus.no_text_error(settings)
        table = splits.assign_documents(blocks, settings)
        if any(found.manifest["corpus"]["fingerprint"] != table.fingerprint for found in finished):
            raise _different_job(out, "they were made from other text")
        if len(finished) == len(settings.seq_len):
            log.info("%s already holds these shards", out)
            return
        statistics = _describe_corpus(read, table, settings, tokenizer)
        counts = (statistics[name] for name in ("documents", "duplicate_documents", "tokens"))
        log.info("{:,} documents ({:,} dropped as duplicates), {:,} tokens".format(*counts))

        for seq_len, entries in _write_shards(blocks, table, settings, tokenizer, workers, scratch).items():
            built, target = scratch / str(seq_len), _folder_of(out, seq_len, settings)
            tokenizer.save(built / "tokenizer")
            shards.write_manifest(built, _content_settings(settings, seq_len), tokenizer, statistics, entries)
            if all(found.folder != target for found in finished):
                _publish(built, target)
            rows = (sum(entry.rows for entry in entries[split]) for split in shards.SPLITS)
            log.info("wrote {:,} training and {:,} validation rows to {}".format(*rows, target))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def run(settings: PreprocessSettings) -> None:
    if len(set(settings.seq_len)) < len(settings.seq_len):
        raise UserError(f"seq_len={settings.seq_len} names a length twice. Give each once.")
    out = Path(settings.out).expanduser()
    outputs.visible_entries(out)
    files = corpus.find_files(settings)
    tokenizer = load_tokenizer(ModelSource(settings.tokenizer, "tokenizer"))
    with exclusive(out):
        _build(files, settings, tokenizer, out)
