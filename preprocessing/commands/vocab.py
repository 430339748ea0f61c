"""`bertforge vocab`: Beam workers count the words of a sample, from which a vocabulary is trained or extended."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from bertforge.files import outputs, stores
from bertforge.files.checksums import checked_source
from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.stores import Location
from bertforge.files.text import read_lines
from bertforge.preprocessing.corpus.counts import ReadCounts
from bertforge.preprocessing.corpus.reading_keys import check_reading_keys
from bertforge.preprocessing.corpus.sources import Corpus, find_corpus
from bertforge.preprocessing.corpus.work_items import WorkPlanner
from bertforge.preprocessing.execution import runners
from bertforge.preprocessing.execution.journal import Journal
from bertforge.preprocessing.execution.plans import Plan
from bertforge.preprocessing.execution.scratch import temporary_folder
from bertforge.preprocessing.execution.waves import run_stage
from bertforge.preprocessing.filters.chain import chosen_filters
from bertforge.preprocessing.pipeline.output import save_tokenizer
from bertforge.preprocessing.report.corpus_report import report_reading
from bertforge.preprocessing.report.funnel import check_filters_left_text
from bertforge.preprocessing.settings import VocabSettings
from bertforge.preprocessing.stages import word_counts
from bertforge.preprocessing.stages.word_counts import Characters
from bertforge.preprocessing.tokenizer import extending, vocabulary
from bertforge.preprocessing.tokenizer.encoding import SPECIAL_TOKENS, Tokenizer
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from bertforge.preprocessing.tokenizer.unspaced import LONGEST_WORD

log = logging.getLogger(__name__)

_UNSPACED_SHARE = 0.01  # of the characters, from which on a vocabulary segments
_UNFINISHED = ".unfinished-vocabulary"  # in a store, marks the files beside it as free to replace


@dataclass(frozen=True)
class _Sample:
    corpus: Corpus
    words: dict[str, int]
    read_counts: ReadCounts
    characters: Characters
    unspaced_share: float  # of the characters, with the sources' weights

    def report(self, remedy: str) -> None:
        """Tells what was read and left out. `remedy` is for words that are too long."""
        report_reading(self.corpus, self.read_counts)
        if overlong := self.characters.overlong:
            share = overlong / self.characters.total
            log.log(
                logging.WARNING if share >= _UNSPACED_SHARE else logging.INFO,
                f"left out: {self.characters.overlong_words:,} words of over {LONGEST_WORD} characters, "
                f"which are {share:.2%} of the text. {remedy}",
            )
        if not self.words:
            raise self.corpus.no_text_error()


def _count_words(settings: VocabSettings, tokenizer: Tokenizer) -> _Sample:
    """`tokenizer` finds the words. Each source counts by its weight, whatever its size."""
    runners.check_runner(settings)
    filters = chosen_filters(settings)
    check_reading_keys(corpus := find_corpus(settings))
    sizes = [corpus.text_size(source) for source in range(len(corpus.source_names))]
    sample = min(settings.sample_mb * 1e6, sum(sizes))
    wanted = [
        sample * (corpus.weights[at] / size if corpus.weights else 1 / sum(sizes)) for at, size in enumerate(sizes)
    ]
    shares = [round(share, 9) for share in wanted]

    out = stores.canonical(stores.locate(settings.out, "out"))
    parent = stores.locate(settings.scratch, "scratch") if settings.scratch else out.parent
    with temporary_folder(out if stores.is_remote(out) and not settings.scratch else parent, ".vocab-") as folder:
        planner = WorkPlanner(corpus, runners.worker_count(settings), folder)
        work = partial(word_counts.count_words, tokenizer=tokenizer, shares=shares, filters=filters)
        with runners.open_runner(settings, folder) as runner:
            run_stage(runner, journal := Journal(folder / "count"), lambda: Plan.of_corpus(work, planner))
        counted = journal.in_order()
        paths, sources, read_counts, characters = zip(*counted, strict=True)
        weights = [max(shares[source], 1) for source in sources]
        words = word_counts.commonest_words(list(zip(paths, weights, strict=True)))
    unspaced, total = np.dot(weights, [(one.unspaced, one.total) for one in characters])
    counts = ReadCounts.sum(read_counts, corpus)
    check_filters_left_text(corpus, counts)
    return _Sample(corpus, words, counts, sum(characters, Characters()), unspaced / max(total, 1))


def _segmenting(settings: VocabSettings) -> VocabSettings:
    """The vowel signs of Thai and its neighbours count as accents, so those are kept unless the user says otherwise."""
    return replace(settings, segment=True, strip_accents=bool(settings.strip_accents))


def _check_bytelevel(settings: VocabSettings) -> None:
    if settings.segment:
        raise UserError("segment=true is of no use with kind=bytelevel, which loses no text. Leave it out.")
    if settings.size < (least := 256 + len(SPECIAL_TOKENS)):
        raise UserError(f"size={settings.size} has no room for every byte and special token. Use {least} or more.")


def _trained(settings: VocabSettings) -> Tokenizer:
    if settings.words:
        raise UserError("words= adds to a vocabulary. Name that with extend=.")
    if settings.kind == "bytelevel":
        _check_bytelevel(settings)
        settings = replace(settings, segment=False)
    settings = _segmenting(settings) if settings.segment else settings
    sample = _count_words(settings, vocabulary.untrained(settings))
    if settings.segment is None and (share := sample.unspaced_share) >= _UNSPACED_SHARE:
        settings = _segmenting(settings)
        accents = "stripped, with its vowel signs" if settings.strip_accents else "kept"
        log.info(
            f"{share:.0%} of the text is written without spaces, so it is segmented, and accents are {accents}. "
            "segment=false turns this off"
        )
        sample = _count_words(settings, vocabulary.untrained(settings))
    sample.report("segment=true cuts them up and keeps them")
    words = sample.words
    log.info(f"training {settings.kind} on {sum(words.values()):,} words, {len(words):,} of them distinct")
    tokenizer = vocabulary.train(words, settings)
    if len(tokenizer) < settings.size:
        log.warning("the corpus gives only %d tokens, not size=%d", len(tokenizer), settings.size)
    return tokenizer


def _extended(settings: VocabSettings, name: str) -> Tokenizer:
    base, usual = load_tokenizer(checked_source(name, "extend")), VocabSettings()
    if not extending.can_extend(base):
        raise UserError(f"extend={name} is of kind=bpe or unigram, which cannot be extended. Train a new one.")
    if settings.lowercase and base.is_wordpiece:  # released commands may say so, to no effect
        settings = replace(settings, lowercase=None)
    for setting in ("size", "kind", "lowercase", "strip_accents", "segment"):
        if getattr(settings, setting) != getattr(usual, setting):
            raise UserError(f"{setting} comes from extend={name}. Leave it out; new_words sets how many are added.")
    if settings.words and (settings.input or settings.sources):
        raise UserError("both words= and a corpus are given. Give one: the words, or a corpus to find them in.")
    if settings.words:
        words = extending.listed_words(list(read_lines(stores.locate(settings.words, "words"))), base)
    else:
        sample = _count_words(settings, base)
        sample.report("A new vocabulary, with segment=true, would keep them")
        words = extending.worst_spelt(sample.words, base, settings.new_words)
    tokenizer = extending.extend(base, words)
    known = {token: index for index, token in enumerate(tokenizer.tokens[len(base) :], len(base))}
    added = [tokenizer.decode([known[word]]) for word in dict.fromkeys(words) if word in known]
    log.info("added %d words in %d tokens, such as %s", len(added), len(known), ", ".join(added[:10]))
    return tokenizer


def _save(tokenizer: Tokenizer, out: Location) -> None:
    if isinstance(out, Path):
        with outputs.new_folder(out) as temporary:
            tokenizer.save(temporary)
        return
    stores.write_bytes(out / _UNFINISHED, b"")
    save_tokenizer(tokenizer, out)
    stores.remove(out / _UNFINISHED)


def run(settings: VocabSettings) -> None:
    out = stores.locate(settings.out, "out")
    finished = stores.exists(out / "tokenizer_config.json")
    if not (finished or stores.exists(out / _UNFINISHED)):
        outputs.require_empty(out)
    tokenizer = _extended(settings, settings.extend) if settings.extend else _trained(settings)
    if not finished:
        _save(tokenizer, out)
        log.info("wrote a vocabulary of %d tokens to %s", len(tokenizer), out)
    elif load_tokenizer(ModelSource(str(out), "out")).fingerprint == tokenizer.fingerprint:
        log.info("%s already holds this vocabulary", out)
    else:
        raise UserError(f"out={out} holds a different vocabulary (other text, size or casing). Choose another out.")
