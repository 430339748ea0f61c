"""`bertforge evaluate task=mlm`: how well a pretrained model predicts the masked words of a corpus or of shards."""

import itertools
import logging
import math
import os
from collections.abc import Iterable

import numpy as np

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.progress import progress_bar
from bertforge.model.config import Head
from bertforge.model.pretraining import PretrainingModel
from bertforge.preprocessing.corpus.passages import CorpusPassages, Passage, sample_passages
from bertforge.preprocessing.corpus.reading_keys import check_reading_keys
from bertforge.preprocessing.corpus.sources import Corpus, find_corpus
from bertforge.preprocessing.report.corpus_report import report_reading
from bertforge.preprocessing.settings import CorpusSettings
from bertforge.preprocessing.shards.format import ShardSet, Split, finished_folders, open_shard_sets
from bertforge.tasks.data.examples import Scores
from bertforge.tasks.data.masked_words import mask_passages
from bertforge.tasks.data.sample import refuse_keys
from bertforge.tasks.kinds.catalogue import LABEL_KEYS
from bertforge.tasks.kinds.masked_lm import MaskedLmSums
from bertforge.tasks.settings import USUAL_SAMPLE, EvaluateSettings
from bertforge.tasks.trained import TrainedModel

log = logging.getLogger(__name__)

_READING_KEYS = ("format", "encoding", "text_field", "separator", "header", "clean", "skip_bad")
_OTHER_TASKS_KEYS = ("dev", "stride", "windows", "pair_column", "label_column", *LABEL_KEYS)
_USUAL_LENGTH, _CHARACTERS_PER_TOKEN = 128, 4  # together they size a passage
_AT_A_TIME = 32  # passages or rows


def _find_text(data: str, settings: EvaluateSettings) -> Corpus:
    refuse_keys(settings, ["split"], "text, which is scored as it is given")
    reading = {name: getattr(settings, name) for name in _READING_KEYS}
    corpus = find_corpus(CorpusSettings([data], settings.out or os.devnull, **reading), input_key="data")
    check_reading_keys(corpus)
    return corpus


def _score_text(corpus: Corpus, trained: TrainedModel, settings: EvaluateSettings) -> Scores:
    max_len, limit = trained.max_len(settings.max_len), USUAL_SAMPLE if settings.sample is None else settings.sample
    passages = CorpusPassages(corpus, _CHARACTERS_PER_TOKEN * (settings.max_len or _USUAL_LENGTH))
    chosen: Iterable[Passage] = sample_passages(passages, limit, settings.seed) if limit else passages
    model, sums, remaining = trained.load(Head(), settings), MaskedLmSums(), iter(chosen)
    with progress_bar(total=len(chosen) if isinstance(chosen, list) else None, unit=" passages", delay=5) as bar:
        while part := list(itertools.islice(remaining, _AT_A_TIME)):
            masked = mask_passages(part, trained.tokenizer, max_len, settings.mask_rate, settings.seed)
            sums.add_passages(model, masked, trained.tokenizer)
            bar.update(len(part))
    report_reading(corpus, passages.read_counts)
    if not sums.counts["words"]:
        raise corpus.no_text_error()
    if not sums.counts["masked_words"]:
        raise UserError(
            f"none of the {sums.counts['words']:,} words from {corpus.described} was masked. "
            "Score more text, or raise mask_rate."
        )
    left_out = {reason: count for reason, count in passages.read_counts.dropped.items() if count}
    drawn = {"seed": settings.seed, "mask_rate": settings.mask_rate, "max_len": max_len}
    return {**sums.scores(), "all_passages": passages.count, "left_out": left_out, **drawn}


def _fitting_shards(data: str, trained: TrainedModel, settings: EvaluateSettings) -> list[ShardSet]:
    refuse_keys(settings, [*_READING_KEYS, "max_len", "mask_rate"], "shards, whose rows and masks are stored")
    if settings.sample == 0 or (settings.sample is None and settings.split == "validation"):
        refuse_keys(settings, ["seed"], "shards that are scored whole, with their stored masks")
    sets, positions = open_shard_sets(data), trained.config.max_positions
    remedy = f"Name the text as data, or run `bertforge preprocess` with tokenizer={settings.init}"
    for shards in sets:
        # An extended vocabulary is another too: its model expects the new words whole, and old shards cut them up.
        if shards.tokenizer.fingerprint != trained.tokenizer.fingerprint:
            raise UserError(f"{shards.folder} was made with another tokenizer than that of {trained.source}. {remedy}.")
        if not len(getattr(shards, settings.split)):
            raise UserError(
                f"{shards.folder} has no {settings.split} rows. Name held-out text as data, or set split=train to "
                "score rows that a run on these shards has trained on."
            )
        too_long = f"{shards.folder} has rows of {shards.seq_len} tokens, but {trained.source}"
        if shards.seq_len > positions and shards is sets[0]:
            raise UserError(f"{too_long} has {positions} positions. {remedy} seq_len={positions}.")
        if shards.seq_len > positions:
            log.warning(f"{too_long} has {positions} positions, so they are left out")
        elif shards.seq_len > trained.longest_trained:
            log.warning(f"{too_long} was trained on {trained.longest_trained} at most")
    return [shards for shards in sets if shards.seq_len <= positions]


def _score_split(split: Split, model: PretrainingModel, settings: EvaluateSettings) -> Scores:
    split.check_files()
    usual = USUAL_SAMPLE if settings.split == "train" else 0
    limit = usual if settings.sample is None else settings.sample
    rows: range | np.ndarray = range(len(split))
    if 0 < limit < split.tokens:
        count = math.ceil(len(split) * limit / split.tokens)
        rows = np.sort(np.random.default_rng(settings.seed).choice(len(split), count, replace=False))
    sums = MaskedLmSums()
    with progress_bar(total=len(rows), unit="row", delay=5) as bar:
        for start in range(0, len(rows), _AT_A_TIME):
            sums.add_shard_rows(model, table := split.take(np.array(rows[start : start + _AT_A_TIME])))
            bar.update(len(table))
    return {**sums.scores(), "all_rows": len(split), "split": settings.split}


def _score_shards(sets: list[ShardSet], trained: TrainedModel, settings: EvaluateSettings) -> Scores:
    """The main scores are those of the longest rows that the model was trained on, as in its run's last validation."""
    model = trained.load(Head(), settings)
    lengths = {one.seq_len: _score_split(getattr(one, settings.split), model, settings) for one in sets}
    main = max((length for length in lengths if length <= trained.longest_trained), default=min(lengths))
    return {**lengths[main], "seq_len": main, "lengths": {str(length): one for length, one in lengths.items()}}


def evaluate_mlm(settings: EvaluateSettings) -> Scores:
    if settings.text_column:
        raise UserError(f"task=mlm reads text as preprocess does. Write text_field={settings.text_column}.")
    refuse_keys(settings, _OTHER_TASKS_KEYS, "task=mlm")
    if not (data := settings.data):
        raise UserError("data has no value. Set data=... (a file, folder or glob of text, or a folder of shards).")
    trained = TrainedModel.named_by(settings)
    trained.require_masked_lm_head()
    # A corpus may come with a manifest of its own.
    if any("tokenizer" in stores.names_in(folder) for folder in finished_folders(stores.locate(data, "data"))):
        scores = _score_shards(_fitting_shards(data, trained, settings), trained, settings)
    else:
        scores = _score_text(_find_text(data, settings), trained, settings)
    parts = scores.get("lengths", {"text": scores}).values()
    trained.check_finite(np.array([one.get(name) or 0 for one in parts for name in ("mlm_loss", "bits_per_byte")]))
    return {"task": "mlm", **scores}


def _figure(scores: Scores, name: str, form: str) -> str:
    mean, error = scores[name], scores["standard_error"][name]
    if mean is None:
        return "unknown"
    return f"{mean:{form}}" + ("" if error is None else f" ± {error:{form}}")


def _extent(scores: Scores, unit: str) -> str:
    scored, whole = scores[unit], scores[f"all_{unit}"]
    return f"all {whole:,} {unit}" if scored == whole else f"{scored:,} of {whole:,} {unit} (sample=0 scores all)"


def mlm_table(scores: Scores) -> str:
    """Each figure with its standard error."""
    lines = []
    for length, one in scores.get("lengths", {None: scores}).items():
        if length:
            lines.append(f"{one['split']} at length {length}: {_extent(one, 'rows')}, with their stored masks")
        else:
            lines.append(f"{_extent(one, 'passages')}: {one['masked_words']:,} of {one['words']:,} words masked")
        lines.append(f"  masked-LM loss  {_figure(one, 'mlm_loss', '.4f')}  over {one['masked_tokens']:,} tokens")
        lines.append(f"  accuracy        {_figure(one, 'mlm_accuracy', '.2%')}")
    if "bits_per_byte" not in scores:
        return "\n".join([*lines, "Shards do not hold the original text. For bits per byte, name that as data."])
    lines.append(f"  bits per byte   {_figure(scores, 'bits_per_byte', '.4f')}  compares models of any vocabulary")
    unknown = "; they count 8 bits each, and are not in the loss or accuracy" if scores["unknown_share"] else ""
    lines.append(f"  [UNK]           {scores['unknown_share']:.2%} of the masked bytes{unknown}")
    if share := scores["simplified_share"]:
        lines.append(f"The tokenizer drops the case or accents of {share:.1%} of the masked words, which flatters it.")
    return "\n".join(lines)
