"""`bertforge vocab`: Beam workers count the words of a sample, from which a vocabulary is trained or extended."""

import logging
import tempfile
from functools import partial
from pathlib import Path

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.text import read_lines
from bertforge.preprocessing.corpus.counts import ReadCounts
from bertforge.preprocessing.corpus.report import passed_over
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.corpus.work_items import WorkPlanner
from bertforge.preprocessing.execution import runners
from bertforge.preprocessing.settings import VocabSettings
from bertforge.preprocessing.stages import word_counts
from bertforge.preprocessing.stages.pipeline import Stages
from bertforge.preprocessing.tokenizer import vocabulary
from bertforge.preprocessing.tokenizer.encoding import SPECIAL_TOKENS, Tokenizer, assemble, wordpiece
from bertforge.preprocessing.tokenizer.loading import load_tokenizer

log = logging.getLogger(__name__)


def _count_words(settings: VocabSettings, tokenizer: Tokenizer) -> dict[str, int]:
    """`tokenizer` gives the normalization. Each source counts by its weight, whatever its size."""
    runners.check_runner(settings)
    corpus = find_corpus(settings)
    sizes = [corpus.text_size(source) for source in range(len(corpus.source_names))]
    sample = min(settings.sample_mb * 1e6, sum(sizes))
    wanted = [
        sample * (corpus.weights[at] / size if corpus.weights else 1 / sum(sizes)) for at, size in enumerate(sizes)
    ]
    shares = [round(share, 9) for share in wanted]

    beside_out = Path(settings.out).expanduser().resolve().parent
    parent = Path(settings.scratch).expanduser() if settings.scratch else beside_out
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".vocab-", dir=parent.absolute()) as folder:
        planner = WorkPlanner(corpus, runners.worker_count(settings), Path(folder))
        work = partial(word_counts.count_words, tokenizer=tokenizer, shares=shares)
        with runners.open_runner(settings, Path(folder)) as runner:
            counted = Stages(runner, Path(folder)).run_waves("count", work, planner.waves, corpus.size)
        read_counts = ReadCounts.sum((read_counts for _, _, read_counts in counted), corpus)
        log.info("\n".join([*passed_over(corpus), *read_counts.lines()]))
        for fault in read_counts.faults:
            log.warning("skipped: %s", fault)
        for doubt in read_counts.doubts():
            log.warning(doubt)
        words = word_counts.commonest_words([(path, max(shares[source], 1)) for path, source, _ in counted])
    if not words:
        raise corpus.no_text_error()
    return words


def _trained(settings: VocabSettings) -> Tokenizer:
    if settings.words:
        raise UserError("words= adds to a vocabulary. Name that with extend=.")
    blank = assemble(wordpiece(list(SPECIAL_TOKENS.values())), settings.lowercase, settings.strip_accents)
    words = _count_words(settings, Tokenizer(blank))
    log.info(f"training {settings.kind} on {sum(words.values()):,} words, {len(words):,} of them distinct")
    tokenizer = vocabulary.train(words, settings)
    if len(tokenizer) < settings.size:
        log.warning("the corpus gives only %d tokens, not size=%d", len(tokenizer), settings.size)
    return tokenizer


def _extended(settings: VocabSettings, name: str) -> Tokenizer:
    base, usual = load_tokenizer(ModelSource(name, "extend")), VocabSettings()
    if not base.is_wordpiece:
        raise UserError(f"extend={name} is not WordPiece, the only kind that can be extended. Train a new one.")
    for setting in ("size", "kind", "lowercase", "strip_accents"):
        if getattr(settings, setting) != getattr(usual, setting):
            raise UserError(f"{setting} comes from extend={name}. Leave it out; new_words sets how many are added.")
    if settings.words and (settings.input or settings.sources):
        raise UserError("both words= and a corpus are given. Give one: the words, or a corpus to find them in.")
    if settings.words:
        words = [
            word for line in read_lines(Path(settings.words).expanduser()) for word in word_counts.words_of(line, base)
        ]
    else:
        words = vocabulary.worst_spelt(_count_words(settings, base), base, settings.new_words)
    tokenizer = vocabulary.extend(base, words)
    log.info("added %d words, such as %s", len(tokenizer) - len(base), ", ".join(tokenizer.tokens[len(base) :][:10]))
    return tokenizer


def run(settings: VocabSettings) -> None:
    out = Path(settings.out).expanduser()
    finished = (out / "tokenizer_config.json").is_file()
    if not finished:
        outputs.require_empty(out)
    tokenizer = _extended(settings, settings.extend) if settings.extend else _trained(settings)
    if not finished:
        with outputs.new_folder(out) as temporary:
            tokenizer.save(temporary)
        log.info("wrote a vocabulary of %d tokens to %s", len(tokenizer), out)
    elif load_tokenizer(ModelSource(str(out), "out")).fingerprint == tokenizer.fingerprint:
        log.info("%s already holds this vocabulary", out)
    else:
        raise UserError(f"out={out} holds a different vocabulary (other text, size or casing). Choose another out.")
